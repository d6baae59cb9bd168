"""Attaches the package to vLLM and Ray. Only this folder knows that vLLM releases differ."""
