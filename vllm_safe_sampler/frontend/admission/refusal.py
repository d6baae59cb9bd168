"""The error of a refused request."""

from vllm.exceptions import VLLMValidationError


def refusal(parameter: str, problem: str) -> VLLMValidationError:
    """HTTP 400. vLLM may log the message, so `problem` never quotes the value."""
    return VLLMValidationError(f"{parameter} {problem}.", parameter=parameter)
