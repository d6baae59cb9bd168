"""Questions to each of an `AsyncLLM`'s engines. vLLM's own calls return only the first answer."""

from __future__ import annotations

import asyncio
from typing import TYPE_CHECKING, Any

from vllm_safe_sampler.contract.status import EngineStatus

if TYPE_CHECKING:
    from vllm.v1.engine.async_llm import AsyncLLM


def engine_ranks(llm: AsyncLLM) -> list[int]:
    return [int.from_bytes(engine, "little") for engine in llm.engine_core.core_engines]


async def call_engine(llm: AsyncLLM, rank: int, method: str, *args: object) -> Any:
    engine = rank.to_bytes(2, "little")
    return await llm.engine_core._call_utility_async(method, *args, engine=engine)


async def engine_status(
    llm: AsyncLLM, rank: int, tried_version: int | None = None, fails_canary: bool | None = None
) -> EngineStatus:
    """Calls `SafeEngineCore.safe_sampler_status`, and sets the gauges."""
    fields = await call_engine(llm, rank, "safe_sampler_status", tried_version, fails_canary)
    status = EngineStatus(*fields)
    llm.output_processor.metrics.set_status(rank, status.fails_canary, status.num_findings)
    return status


async def all_statuses(llm: AsyncLLM) -> dict[int, EngineStatus]:
    ranks = engine_ranks(llm)
    llm.output_processor.metrics.set_engines(ranks)
    statuses = await asyncio.gather(*(engine_status(llm, rank) for rank in ranks))
    return dict(zip(ranks, statuses, strict=True))
