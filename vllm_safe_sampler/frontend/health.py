"""Hooks of `AsyncLLM`: its engines are protected, and its readiness includes their canaries."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from vllm.usage.usage_lib import UsageContext
from vllm.v1.engine.exceptions import EngineUnhealthyError

from vllm_safe_sampler import settings
from vllm_safe_sampler.attach.seams import UnprotectedError
from vllm_safe_sampler.engine.startup import generates
from vllm_safe_sampler.frontend.canary import Canary, engine_ranks, engine_status

if TYPE_CHECKING:
    from vllm.v1.engine.async_llm import AsyncLLM

_SERVERS = (UsageContext.OPENAI_API_SERVER, UsageContext.OPENAI_BATCH_RUNNER)


def attach_canary(stock: Callable[..., None], llm: AsyncLLM, *args: Any, **kwargs: Any) -> None:
    stock(llm, *args, **kwargs)
    llm.safe_sampler_canary = Canary(llm)
    llm.output_processor.on_invalid_logits = llm.safe_sampler_canary.suspect
    arguments = inspect.signature(stock).bind(llm, *args, **kwargs).arguments
    llm.output_processor.callers_see_marks = arguments.get("usage_context") not in _SERVERS


async def check_engines(stock: Callable[..., Any], llm: AsyncLLM) -> Any:
    """Hooks the server's first call to its engines, which other machines may have started."""
    if generates(llm.vllm_config) and not llm.safe_sampler_canary.engines_checked:
        for rank in engine_ranks(llm):
            try:
                theirs, _ = await engine_status(llm, rank)
            except Exception as error:
                raise UnprotectedError(f"engine {rank} runs without it ({error})") from error
            if theirs != settings.identity():
                raise UnprotectedError(f"engine {rank} runs {theirs}, not {settings.identity()}")
        llm.safe_sampler_canary.engines_checked = True
    return await stock(llm)


async def check_health_generate(stock: Callable[..., Any], llm: AsyncLLM, timeout_s: float) -> None:
    await stock(llm, timeout_s)
    if not generates(llm.vllm_config):
        return
    ranks = engine_ranks(llm)
    statuses = await asyncio.gather(*(engine_status(llm, rank) for rank in ranks))
    if broken := [rank for rank, (_, is_broken) in zip(ranks, statuses, strict=True) if is_broken]:
        raise EngineUnhealthyError(
            f"The model gives NaN or infinite logits for ordinary prompts (engine ranks: {broken})",
            reason="invalid_logits",
            engine_ranks=broken,
        )
