"""The guard for code that has tensors or a transformers model, and no vLLM engine."""
