"""Our two errors as exceptions, and on the routes where vLLM would lose them."""

from collections.abc import AsyncIterator, Callable
from http import HTTPStatus
from typing import Any

from vllm.exceptions import GenerationError, VLLMValidationError

from vllm_safe_sampler.contract.messages import INVALID_LOGITS, NO_ALLOWED_TOKEN
from vllm_safe_sampler.contract.reports import total_mark
from vllm_safe_sampler.frontend.outputs import current_reply


class FaultError(GenerationError):
    """vLLM's routes expect a `GenerationError`, and log no traceback for one."""

    name: str


class InvalidLogitsError(FaultError):
    name = INVALID_LOGITS


class NoAllowedTokenError(VLLMValidationError, FaultError):
    name = NO_ALLOWED_TOKEN

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.status_code = HTTPStatus.BAD_REQUEST


_BY_NAME = {error.name: error for error in (InvalidLogitsError, NoAllowedTokenError)}


def to_exception(stock: Callable[..., Exception], error: Any) -> Exception:
    return _BY_NAME[error.code](error.message) if error.code in _BY_NAME else stock(error)


def create_error_response(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Chat streams call every `GenerationError` internal, whatever its status."""
    response = stock(*args, **kwargs)
    if response.error.message.startswith(NO_ALLOWED_TOKEN):
        response.error.type = "BadRequestError"
    return response


async def responses_stream(
    stock: Callable[..., Any],
    serving: Any,
    request: Any,
    params: Any,
    results: AsyncIterator[Any],
    *args: Any,
    **kwargs: Any,
) -> AsyncIterator[Any]:
    """Ends the stream with an error event. Stock builds one that its own schema rejects."""
    from openai.types.responses import ResponseErrorEvent

    async def past_stocks_handler() -> AsyncIterator[Any]:
        try:
            async for result in results:
                yield result
        except FaultError as fault:
            raise _Smuggled from fault

    number = 0
    try:
        async for event in stock(serving, request, params, past_stocks_handler(), *args, **kwargs):
            number = event.sequence_number + 1
            yield event
    except _Smuggled as smuggled:
        fault: Any = smuggled.__cause__
        yield ResponseErrorEvent(
            type="error", code=fault.name, message=str(fault), param=None, sequence_number=number
        )


class _Smuggled(Exception):
    pass


async def responses_background(
    stock: Callable[..., Any], serving: Any, request: Any, *args: Any, **kwargs: Any
) -> None:
    """No reply is left to carry an error or a mark, so the stored response must."""
    from openai.types.responses import ResponseError

    try:
        await stock(serving, request, *args, **kwargs)
    except FaultError as fault:
        if response := serving.response_store.get(request.request_id):
            response.status = "failed"  # Stock would leave it queued for ever.
            response.error = ResponseError(code="server_error", message=str(fault))
    reply = current_reply.get()
    if reply and reply.marked and (response := serving.response_store.get(request.request_id)):
        response.safe_sampler = total_mark(reply.marks.values())
