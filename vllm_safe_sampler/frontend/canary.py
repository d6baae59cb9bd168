"""When the server's own prompts run, and when their results condemn an engine."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import itertools
import weakref
from collections import defaultdict
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING

from vllm_safe_sampler.attach.seams import logger
from vllm_safe_sampler.frontend.canary_request import PROMPTS, Result, send_canary
from vllm_safe_sampler.frontend.engines import engine_ranks, engine_status

if TYPE_CHECKING:
    from vllm.v1.engine.async_llm import AsyncLLM

PAUSE_SECONDS = 1.0
BROKEN_PAUSE_SECONDS = 3.0


class Canary:
    def __init__(self, llm: AsyncLLM) -> None:
        self._llm = weakref.proxy(llm)  # vLLM shuts an engine down when it is collected.
        self._watches: dict[int, asyncio.Task[None]] = {}
        self._attempts: set[asyncio.Task[tuple[int, Result]]] = set()
        self._decided: dict[int, asyncio.Event] = defaultdict(asyncio.Event)
        self._suspected: set[int] = set()
        self._num_calls_in_the_way = 0
        self.failing: set[int] = set()

    def suspect(self, rank: int) -> None:
        """A request has failed on this engine, or its weights have not been tried."""
        self._suspected.add(rank)
        if rank not in self._watches:
            # In a context of its own: the canary belongs to no HTTP reply.
            watch = asyncio.create_task(self._watch(rank), context=contextvars.Context())
            self._watches[rank] = watch

    async def decide(self, rank: int) -> None:
        """Returns once a canary has had its chance."""
        self.suspect(rank)
        await self._decided[rank].wait()

    @contextlib.asynccontextmanager
    async def standing_aside(self) -> AsyncIterator[None]:
        """No canary is in any engine meanwhile."""
        self._num_calls_in_the_way += 1
        try:
            if attempts := [attempt for attempt in self._attempts if attempt.cancel()]:
                await asyncio.wait(attempts)
            yield
        finally:
            self._num_calls_in_the_way -= 1

    async def _watch(self, rank: int) -> None:
        prompts = itertools.cycle(PROMPTS)
        failures: list[int] = []  # The version of the weights at each of those in a row.
        try:
            while (rank in self._suspected or rank in self.failing) and self._exists(rank):
                self._suspected.discard(rank)
                version, result = await self._try_while_it_exists(rank, next(prompts))
                if result in (Result.FAILED, Result.INTERRUPTED):
                    self._suspected.add(rank)
                if result == Result.FAILED:
                    failures = [*failures, version][-len(PROMPTS) :]
                    if failures.count(version) == len(PROMPTS):
                        await self._tell(rank, version, failing=True)
                elif result != Result.INTERRUPTED:
                    failures = []
                    await self._conclude(rank, version, result)
                await asyncio.sleep(BROKEN_PAUSE_SECONDS if rank in self.failing else PAUSE_SECONDS)
        finally:
            del self._watches[rank]
            self._wake_waiters(rank)
            # An engine that elastic scaling has removed would never pass, and so page for ever.
            if rank in self.failing:
                self.failing.remove(rank)
                self._llm.output_processor.metrics.set_status(rank, False, 0)

    def _exists(self, rank: int) -> bool:
        return not self._llm.errored and rank in engine_ranks(self._llm)

    async def _try_while_it_exists(self, rank: int, text: str) -> tuple[int, Result]:
        """An engine that is removed meanwhile never answers."""
        if self._num_calls_in_the_way:
            return 0, Result.INTERRUPTED
        attempt = asyncio.create_task(self._try(rank, text))
        self._attempts.add(attempt)
        while not attempt.done() and self._exists(rank):
            await asyncio.wait([attempt], timeout=PAUSE_SECONDS)
        self._attempts.remove(attempt)
        if attempt.cancel() or attempt.cancelled() or attempt.exception():
            return 0, Result.INTERRUPTED
        return attempt.result()

    async def _try(self, rank: int, text: str) -> tuple[int, Result]:
        status = await engine_status(self._llm, rank)
        result = await send_canary(self._llm, rank, text) if status.can_run else Result.ASLEEP
        return status.weights_version, result

    async def _conclude(self, rank: int, version: int, result: Result) -> None:
        if result == Result.ASLEEP:  # Waking up gives the weights a new version, which is tried.
            self._wake_waiters(rank)
        else:
            await self._tell(rank, version, failing=False if result == Result.PASSED else None)

    async def _tell(self, rank: int, version: int, failing: bool | None) -> None:
        """The engine keeps the result, for all its API servers. None proves nothing."""
        if failing and rank not in self.failing:
            self.failing.add(rank)
            logger.error("safe sampler: engine %d fails its canary; /health_generate is 503", rank)
        elif failing is False and rank in self.failing:
            self.failing.remove(rank)
            logger.info("safe sampler: engine %d passes its canary again", rank)
        await engine_status(self._llm, rank, version, failing)
        self._wake_waiters(rank)

    def _wake_waiters(self, rank: int) -> None:
        if decided := self._decided.pop(rank, None):
            decided.set()
