"""`AsyncLLM.encode` raises for an input that failed, and over HTTP says which one it was."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from vllm.utils.serial_utils import EMBED_DTYPES

from vllm_safe_sampler.contract import messages
from vllm_safe_sampler.frontend.admission.refusal import refusal
from vllm_safe_sampler.frontend.errors import InvalidOutputError
from vllm_safe_sampler.frontend.outputs import error_of
from vllm_safe_sampler.frontend.reply import current_reply

if TYPE_CHECKING:
    import torch
    from vllm.entrypoints.pooling.types import PoolingServeContext
    from vllm.outputs import PoolingRequestOutput
    from vllm.v1.engine.async_llm import AsyncLLM

Outputs = AsyncGenerator["PoolingRequestOutput", None]


@dataclass
class _Batch:
    """The inputs of one HTTP request. vLLM asks for their outputs in order."""

    context: PoolingServeContext
    num_asked: int = 0

    def input_name(self, number: int) -> str:
        if chunks := self.context.chunked_embedding_metadata:
            return f"input {chunks[number].prompt_index}"
        # A model that embeds them apart gets the queries first. A cross-encoder gets pairs.
        if num_queries := self.context.n_queries:
            return f"query {number}" if number < num_queries else f"document {number - num_queries}"
        return f"input {number}"

    def check_encoding(self, number: int, output: torch.Tensor) -> None:
        """Finite values can still overflow the narrow type that a client wants them in."""
        request = self.context.request
        name = getattr(request, "embed_dtype", "float32")
        if name == "float32" or request.encoding_format == "float":
            return
        if not output.to(EMBED_DTYPES[name].torch_dtype).float().isfinite().all():
            raise refusal("embed_dtype", messages.encoding_overflow(self.input_name(number), name))


_batch: ContextVar[_Batch | None] = ContextVar("pooling_batch", default=None)


async def note_batch(
    stock: Callable[..., Awaitable[PoolingServeContext]], *args: Any, **kwargs: Any
) -> PoolingServeContext:
    """Every pooling route begins here, in the task that goes on to call `encode`."""
    context = await stock(*args, **kwargs)
    _batch.set(_Batch(context))
    return context


def encode(
    stock: Callable[..., Outputs],
    llm: AsyncLLM,
    prompt: object,
    pooling_params: object,
    request_id: str,
    *args: Any,
    **kwargs: Any,
) -> Outputs:
    outputs = stock(llm, prompt, pooling_params, request_id, *args, **kwargs)
    if reply := current_reply.get():
        reply.add_choices(request_id, 1)
    if (batch := _batch.get()) is None:
        return _checked(outputs, None, 0)
    batch.num_asked += 1
    return _checked(outputs, batch, batch.num_asked - 1)


async def _checked(outputs: Outputs, batch: _Batch | None, number: int) -> Outputs:
    async with contextlib.aclosing(outputs):
        async for output in outputs:
            if message := error_of(output.outputs):
                if batch:
                    message = messages.naming_input(message, batch.input_name(number))
                error = InvalidOutputError(message)
                if reply := current_reply.get():
                    reply.error = reply.error or error
                raise error
            if batch:
                batch.check_encoding(number, output.outputs.data)
            yield output
