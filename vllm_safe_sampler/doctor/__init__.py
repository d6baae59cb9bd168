"""Answers "why NaN?" by running a model as vLLM would serve it, and watching every module."""
