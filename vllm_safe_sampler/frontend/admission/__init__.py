"""Admission: a request is served by its one clear meaning, or refused with the parameter's name.

`prepare` runs before vLLM reads a request's parameters, and `admit` on each request that vLLM
has made of them, just before it is recorded and sent.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple

from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import SamplingParams
from vllm.v1.engine import EngineCoreRequest

from vllm_safe_sampler.frontend.admission import conversion, limits, size, transport
from vllm_safe_sampler.frontend.admission.refusal import refusal

if TYPE_CHECKING:
    from vllm.pooling_params import PoolingParams
    from vllm.v1.engine.async_llm import AsyncLLM
    from vllm.v1.engine.input_processor import InputProcessor
    from vllm.v1.engine.llm_engine import LLMEngine
    from vllm.v1.engine.output_processor import OutputProcessor, RequestOutputCollector


class _BadValueError(VLLMValidationError, ValueError):
    """A 400 over HTTP, and still what a caller of `add_request` expects."""


class _Arrival(NamedTuple):
    engine: LLMEngine | AsyncLLM
    streams_input: bool


# The output processor does not know its engine. The task that feeds streaming input inherits this.
_arrival: ContextVar[_Arrival | None] = ContextVar("arrival", default=None)


def prepare(params: SamplingParams | PoolingParams) -> SamplingParams | PoolingParams:
    """Parameters that vLLM can validate, deep-copy and expand. The caller's stay as they are."""
    if not isinstance(params, SamplingParams):
        size.check(params)
        return params  # vLLM fills in the pooling task on the caller's own object.
    params = conversion.converted(params, SamplingParams)
    limits.check_n(params.n)
    size.check(params, copies=params.n)
    limits.check_bad_words(params.bad_words or [])
    return params


def admit(request: EngineCoreRequest, destination: transport.Destination) -> None:
    """Makes `request` safe to send, in place, or raises."""
    conversion.convert(request, EngineCoreRequest)
    size.check(request)
    limits.fit_request(request, destination.config)
    transport.check(request, destination)


def from_optional(
    stock: Callable[..., SamplingParams], *args: Any, **kwargs: Any
) -> SamplingParams:
    """HTTP routes come here before a stream has begun, while they can still answer 400."""
    # vLLM would clamp NaN to -100.
    if any(bias != bias for bias in (kwargs.get("logit_bias") or {}).values()):
        raise refusal("logit_bias", "must not hold NaN")
    params = stock(*args, **kwargs)
    size.check(params, copies=params.n)
    limits.check_counts(params)
    return params


def add_request(
    stock: Callable[..., str],
    engine: LLMEngine,
    request_id: str,
    prompt: object,
    *args: Any,
    **kwargs: Any,
) -> str:
    with _arriving(engine, prompt):
        return stock(engine, request_id, prompt, *args, **kwargs)


async def add_request_async(
    stock: Callable[..., Awaitable[RequestOutputCollector]],
    engine: AsyncLLM,
    request_id: str,
    prompt: object,
    *args: Any,
    **kwargs: Any,
) -> RequestOutputCollector:
    with _arriving(engine, prompt):
        try:
            return await stock(engine, request_id, prompt, *args, **kwargs)
        except ValueError as error:
            # Some of vLLM's checks raise this, and `generate` makes it a 500 with no message.
            raise _BadValueError(str(error)) from error


async def notify_rejected(
    stock: Callable[..., Awaitable[None]],
    engine: AsyncLLM,
    request_id: str,
    kv_transfer_params: dict[str, Any],
    **kwargs: Any,
) -> None:
    """With a KV connector, vLLM sends the engine these parameters of a refused request."""
    size.check(SamplingParams(extra_args={"kv_transfer_params": kv_transfer_params}))
    await stock(engine, request_id, kv_transfer_params, **kwargs)


def process_inputs(
    stock: Callable[..., EngineCoreRequest],
    processor: InputProcessor,
    request_id: str,
    prompt: object,
    params: SamplingParams | PoolingParams,
    *args: Any,
    **kwargs: Any,
) -> EngineCoreRequest:
    request = stock(processor, request_id, prompt, prepare(params), *args, **kwargs)
    # vLLM builds the request that closes streaming input first, and sends it from a `finally`,
    # where a refusal would reach nobody.
    if (arrival := _arrival.get()) and arrival.streams_input and not request.resumable:
        admit(request, transport.Destination.of(arrival.engine))
    return request


def record_request(
    stock: Callable[..., None],
    processor: OutputProcessor,
    request: EngineCoreRequest,
    *args: Any,
    **kwargs: Any,
) -> None:
    """Each child and each chunk of input comes here as it will be sent, and has no state yet."""
    if arrival := _arrival.get():
        admit(request, transport.Destination.of(arrival.engine))
    stock(processor, request, *args, **kwargs)


@contextmanager
def _arriving(engine: LLMEngine | AsyncLLM, prompt: object) -> Iterator[None]:
    # A ready-made request skips `process_inputs`, and is expanded all the same.
    if isinstance(prompt, EngineCoreRequest) and prompt.sampling_params is not None:
        prompt.sampling_params = prepare(prompt.sampling_params)
    token = _arrival.set(_Arrival(engine, streams_input=hasattr(prompt, "__aiter__")))
    try:
        yield
    finally:
        _arrival.reset(token)
