"""Hooks of `AsyncLLM`: it is ready once its canaries have had their chance, and none fails."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, TypeVar

from vllm.v1.engine.exceptions import EngineUnhealthyError

from vllm_safe_sampler.contract.messages import INVALID_LOGITS, INVALID_OUTPUT
from vllm_safe_sampler.frontend.engines import all_statuses

if TYPE_CHECKING:
    from vllm.v1.engine.async_llm import AsyncLLM

    from vllm_safe_sampler.contract.status import EngineStatus

T = TypeVar("T")


async def check_health_generate(stock: Callable[..., Any], llm: AsyncLLM, timeout_s: float) -> None:
    deadline = asyncio.get_running_loop().time() + timeout_s
    await stock(llm, timeout_s)
    canary, statuses = llm.safe_sampler_canary, await all_statuses(llm)
    for rank in _ranks(statuses, lambda status: status.fails_canary):
        if rank not in canary.failing:  # Another API server found it, and may have gone since.
            canary.suspect(rank)
    _raise_if_unfit(llm, statuses)
    if untried := _ranks(statuses, lambda status: not status.is_tried):
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout_at(deadline):
                await asyncio.gather(*map(canary.decide, untried))
                statuses = await all_statuses(llm)
        _raise_if_unfit(llm, statuses)
    if untried := _ranks(statuses, lambda status: not status.is_tried):
        raise _unready("No canary has run on these weights yet", "canary_pending", untried)


async def without_canaries(
    stock: Callable[..., Awaitable[T]], llm: AsyncLLM, *args: Any, **kwargs: Any
) -> T:
    """For a trainer's calls, which assume that no request is running.

    A canary's blocks would make `reset_prefix_cache` fail, and `collective_rpc` may put its
    memory to sleep.
    """
    async with llm.safe_sampler_canary.standing_aside():
        return await stock(llm, *args, **kwargs)


def _raise_if_unfit(llm: AsyncLLM, statuses: dict[int, EngineStatus]) -> None:
    if broken := _ranks(statuses, lambda status: status.fails_canary):
        pools = llm.model_config.runner_type == "pooling"
        what, reason = ("outputs", INVALID_OUTPUT) if pools else ("logits", INVALID_LOGITS)
        raise _unready(f"The model gives unusable {what} for ordinary prompts", reason, broken)
    if resting := _ranks(statuses, lambda status: not status.can_run):
        raise _unready("The weights are asleep or being updated", "sleeping", resting)


def _ranks(statuses: dict[int, EngineStatus], test: Callable[[EngineStatus], bool]) -> list[int]:
    return [rank for rank, status in statuses.items() if test(status)]


def _unready(message: str, reason: str, ranks: list[int]) -> EngineUnhealthyError:
    return EngineUnhealthyError(
        f"{message} (engine ranks: {ranks})", reason=reason, engine_ranks=ranks
    )
