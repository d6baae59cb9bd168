"""`/v1/responses`, whose streams and background requests would lose an error or a mark."""

from collections.abc import AsyncIterator, Callable
from typing import TYPE_CHECKING, Any

from openai.types.responses import Response, ResponseError, ResponseErrorEvent
from pydantic import BaseModel
from vllm.exceptions import VLLMClientError

from vllm_safe_sampler.frontend.admission.refusal import refusal
from vllm_safe_sampler.frontend.errors import FaultError
from vllm_safe_sampler.frontend.reply import current_reply

if TYPE_CHECKING:
    from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
    from vllm.entrypoints.openai.responses.serving import OpenAIServingResponses


# A request is admitted, and so may be refused, only once its results are read.
_ERRORS = FaultError, VLLMClientError
_ECHOED = {*Response.model_fields, "request_id"}


class _StreamFailed(Exception):
    """Gets past vLLM's handler, which builds an event that its own schema rejects."""

    def __init__(self, error: Exception) -> None:
        self.error = error


async def stream(
    stock: Callable[..., AsyncIterator[Any]],
    serving: "OpenAIServingResponses",
    request: "ResponsesRequest",
    sampling_params: Any,
    result_generator: AsyncIterator[Any],
    *args: Any,
    **kwargs: Any,
) -> AsyncIterator[Any]:
    """Ends the stream with an error event."""

    async def results() -> AsyncIterator[Any]:
        try:
            async for result in result_generator:
                yield result
        except _ERRORS as error:
            raise _StreamFailed(error) from None

    number = 0
    try:
        _require_encodable(request)
        async for event in stock(serving, request, sampling_params, results(), *args, **kwargs):
            number = event.sequence_number + 1
            # A client can read a background stream again, in a reply that knows of no fault.
            if request.background and hasattr(event, "response"):
                _mark(event.response)
            yield event
    except _StreamFailed as failure:
        error = failure.error
        _store_error(serving, request, error)
        code = error.name if isinstance(error, FaultError) else "invalid_request_error"
        yield ResponseErrorEvent(
            type="error", code=code, message=str(error), param=None, sequence_number=number
        )
    _mark(serving.response_store.get(request.request_id))


async def background(
    stock: Callable[..., Any],
    serving: "OpenAIServingResponses",
    request: "ResponsesRequest",
    *args: Any,
    **kwargs: Any,
) -> None:
    """No reply is left to carry an error or a mark, so the stored response must."""
    try:
        await stock(serving, request, *args, **kwargs)
    except _ERRORS as error:
        _store_error(serving, request, error)
    _mark(serving.response_store.get(request.request_id))


def _require_encodable(request: BaseModel) -> None:
    """Events echo the request, and a lone surrogate in one would break the stream off."""
    for name in request.model_fields_set & _ECHOED:
        try:
            request.model_dump_json(include={name}, warnings=False)
        except ValueError:
            raise _StreamFailed(
                refusal(name, "is not valid Unicode, or is nested too deeply")
            ) from None


def _store_error(
    serving: "OpenAIServingResponses", request: "ResponsesRequest", error: Exception
) -> None:
    if response := serving.response_store.get(request.request_id):
        response.status = "failed"  # Stock would leave it queued for ever.
        response.error = ResponseError(code="server_error", message=str(error))


def _mark(response: Any) -> None:
    reply = current_reply.get()
    if response is not None and reply and reply.marks:
        response.safe_sampler = reply.mark()
