"""Tensors in, tokens and verdicts out. Nothing here imports vLLM."""
