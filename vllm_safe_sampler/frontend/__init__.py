"""Runs beside the caller: admission, replies, metrics and health."""
