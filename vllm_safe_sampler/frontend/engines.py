"""Questions to each of a frontend's engines. vLLM's own calls return only the first answer."""

from __future__ import annotations

import asyncio
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from vllm.v1.engine.core_client import InprocClient

from vllm_safe_sampler.contract.audits import Audit
from vllm_safe_sampler.contract.status import EngineStatus

if TYPE_CHECKING:
    from vllm.v1.engine.async_llm import AsyncLLM
    from vllm.v1.engine.llm_engine import LLMEngine


def engine_ranks(llm: AsyncLLM) -> list[int]:
    return [int.from_bytes(engine, "little") for engine in llm.engine_core.core_engines]


async def call_engine(llm: AsyncLLM, rank: int, method: str, *args: object) -> Any:
    engine = rank.to_bytes(2, "little")
    return await llm.engine_core._call_utility_async(method, *args, engine=engine)


async def engine_status(
    llm: AsyncLLM, rank: int, tried_version: int | None = None, fails_canary: bool | None = None
) -> EngineStatus:
    """Calls `SafeEngineCore.safe_sampler_status`, and brings the metrics up to date."""
    fields = await call_engine(llm, rank, "safe_sampler_status", tried_version, fails_canary)
    return _take_status(llm, rank, fields)


async def all_statuses(llm: AsyncLLM) -> dict[int, EngineStatus]:
    ranks = engine_ranks(llm)
    llm.output_processor.metrics.set_engines(ranks)
    statuses = await asyncio.gather(*(engine_status(llm, rank) for rank in ranks))
    return dict(zip(ranks, statuses, strict=True))


def call_only_engine(engine: LLMEngine, method: str, *args: object) -> Any:
    client = engine.engine_core
    if not isinstance(client, InprocClient):
        return client.call_utility(method, *args)
    answer = getattr(client.engine_core, method)(*args)
    if not isinstance(answer, Future):
        return answer
    while not answer.done():  # An engine in this process has no loop of its own.
        client.get_output()
    return answer.result()


def only_engine_status(engine: LLMEngine) -> EngineStatus:
    rank = engine.vllm_config.parallel_config.data_parallel_index
    return _take_status(engine, rank, call_only_engine(engine, "safe_sampler_status"))


def _take_status(llm: LLMEngine | AsyncLLM, rank: int, fields: list[Any]) -> EngineStatus:
    status, metrics = EngineStatus(*fields), llm.output_processor.metrics
    metrics.set_status(rank, status.fails_canary, status.num_findings)
    for audit, count in status.audits:
        metrics.count_audits(Audit(*audit), rank, count)
    return status
