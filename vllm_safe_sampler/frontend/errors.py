"""Our errors as exceptions, which `AsyncLLM` raises and vLLM's routes turn into replies."""

from __future__ import annotations

from collections.abc import Callable
from http import HTTPStatus
from typing import TYPE_CHECKING, Any

from vllm.exceptions import GenerationError, VLLMValidationError

from vllm_safe_sampler.contract.messages import (
    INVALID_LOGITS,
    INVALID_OUTPUT,
    INVALID_PARAMETERS,
    NO_ALLOWED_TOKEN,
)

if TYPE_CHECKING:
    from vllm.outputs import RequestOutput


class FaultError(GenerationError):
    """vLLM's routes expect a `GenerationError`, and log no traceback for one."""

    name: str
    # For a caller who asked only for the final output: the good tokens before the fault.
    output: RequestOutput | None = None


class InvalidLogitsError(FaultError):
    name = INVALID_LOGITS


class InvalidOutputError(FaultError):
    name = INVALID_OUTPUT


class _BadRequestError(VLLMValidationError, FaultError):
    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.status_code = HTTPStatus.BAD_REQUEST


class NoAllowedTokenError(_BadRequestError):
    name = NO_ALLOWED_TOKEN


class InvalidParametersError(_BadRequestError):
    name = INVALID_PARAMETERS


BY_NAME: dict[str, type[FaultError]] = {
    error.name: error for error in (InvalidLogitsError, NoAllowedTokenError, InvalidParametersError)
}


def create_error_response(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Chat streams call every `GenerationError` internal, whatever its status."""
    response = stock(*args, **kwargs)
    if response.error.code == HTTPStatus.BAD_REQUEST and response.error.type == _INTERNAL:
        response.error.type = "BadRequestError"
    return response


_INTERNAL = "InternalServerError"
