"""What a program can ask about its `LLM` or `AsyncLLM`. For the second, await the result."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, TypeVar

from vllm_safe_sampler.contract.audits import Outcome
from vllm_safe_sampler.contract.messages import ERROR_NAMES
from vllm_safe_sampler.contract.reports import FAULTS, OUTCOMES
from vllm_safe_sampler.frontend.engines import (
    all_statuses,
    call_engine,
    engine_ranks,
    only_engine_status,
)

if TYPE_CHECKING:
    from vllm.entrypoints.llm import LLM
    from vllm.v1.engine.async_llm import AsyncLLM
    from vllm.v1.engine.llm_engine import LLMEngine

T = TypeVar("T")
_METHOD = "safe_sampler_findings"


def check_weights(llm: LLM | AsyncLLM) -> list[str] | Awaitable[list[str]]:
    """Scan every rank's weights now. Returns one line for each tensor that is not finite."""
    return _with_findings(llm, list, scan_now=True)


def stats(llm: LLM | AsyncLLM) -> dict[str, Any] | Awaitable[dict[str, Any]]:
    """What `/metrics` would count for this engine, and every rank's non-finite weights."""

    def summarise(findings: list[str]) -> dict[str, Any]:
        totals = getattr(llm, "llm_engine", llm).output_processor.metrics.totals
        return {
            "faults": {kind: totals[kind] for kind in FAULTS},
            "retries": {outcome: totals[outcome] for outcome in OUTCOMES},
            "errors": {error: totals[error] for error in ERROR_NAMES},
            "repairs": totals["repaired_steps"],
            "audits": {outcome.value: totals[outcome] for outcome in Outcome},
            "weight_findings": findings,
        }

    return _with_findings(llm, summarise, scan_now=False)


def protected_engine(llm: LLM | AsyncLLM) -> LLMEngine | AsyncLLM:
    engine = getattr(llm, "llm_engine", llm)
    if not hasattr(engine, "output_processor"):
        raise TypeError(f"Expected vLLM's LLM or AsyncLLM, not {type(llm).__name__}.")
    if not hasattr(engine.output_processor, "metrics"):
        raise ValueError("This LLM runs without the safe sampler, so nothing was counted.")
    return engine


def _with_findings(
    llm: LLM | AsyncLLM, finish: Callable[[list[str]], T], scan_now: bool
) -> T | Awaitable[T]:
    engine = protected_engine(llm)
    if not inspect.iscoroutinefunction(engine.collective_rpc):
        only_engine_status(engine)  # Which brings the news of audits.
        return finish(_lines(engine.collective_rpc(_METHOD, args=(scan_now,))))

    async def ask_every_engine() -> T:
        ranks = engine_ranks(engine)
        call = "collective_rpc", _METHOD, None, (scan_now,)
        answers = await asyncio.gather(*(call_engine(engine, rank, *call) for rank in ranks))
        await all_statuses(engine)  # So that the gauge agrees.
        return finish(
            [
                f"engine {rank}, {line}" if len(ranks) > 1 else line
                for rank, answer in zip(ranks, answers, strict=True)
                for line in _lines(answer)
            ]
        )

    return ask_every_engine()


def _lines(by_rank: list[list[str] | None]) -> list[str]:
    if None in by_rank:
        raise RuntimeError("The weights cannot be scanned while they are asleep or being updated.")
    return [line for lines in by_rank for line in lines or ()]
