"""Keeps NaN logits and impossible constraints from crashing vLLM or passing as an answer."""

__version__ = "0.1.0"
