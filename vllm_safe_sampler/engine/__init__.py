"""Runs in the engine core: retries or ends a faulty request, and keeps the KV cache clean."""
