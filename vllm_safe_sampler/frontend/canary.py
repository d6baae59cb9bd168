"""After a request fails, the server's own prompts tell whether its engine is broken."""

from __future__ import annotations

import asyncio
import contextvars
import itertools
import uuid
import weakref
from typing import TYPE_CHECKING

from vllm.sampling_params import SamplingParams

from vllm_safe_sampler.attach.seams import logger
from vllm_safe_sampler.frontend.errors import InvalidLogitsError
from vllm_safe_sampler.frontend.metrics import CANARY_FAILING

if TYPE_CHECKING:
    from vllm.v1.engine.async_llm import AsyncLLM

# No word is in all of them, so that one bad embedding cannot condemn an engine.
PROMPTS = ("The sky is blue", "Count to ten", "Good morning, friend")
NUM_TOKENS = 2  # So that a decode step runs as well as a prefill.
PAUSE_SECONDS = 1.0
BROKEN_PAUSE_SECONDS = 3.0


async def engine_status(
    llm: AsyncLLM, rank: int, fails_canary: bool | None = None
) -> tuple[str, bool]:
    """Calls `SafeEngineCore.safe_sampler_status` on one engine."""
    return await llm.engine_core._call_utility_async(
        "safe_sampler_status", fails_canary, engine=rank.to_bytes(2, "little")
    )


def engine_ranks(llm: AsyncLLM) -> list[int]:
    return [int.from_bytes(engine, "little") for engine in llm.engine_core.core_engines]


class Canary:
    def __init__(self, llm: AsyncLLM) -> None:
        self._llm = weakref.proxy(llm)  # vLLM shuts an engine down when it is collected.
        self._watches: dict[int, asyncio.Task[None]] = {}
        self._suspected: set[int] = set()
        self._warned = False
        self.failing: set[int] = set()
        self.engines_checked = False

    def suspect(self, rank: int) -> None:
        """A request or a canary has failed on this engine, outside any weight update."""
        self._suspected.add(rank)
        if rank not in self._watches:
            # In a context of its own: the canary belongs to no HTTP reply.
            watch = asyncio.create_task(self._watch(rank), context=contextvars.Context())
            self._watches[rank] = watch

    async def _watch(self, rank: int) -> None:
        prompts = itertools.cycle(PROMPTS)
        dead_in_a_row = 0
        try:
            while (rank in self._suspected or rank in self.failing) and self._exists(rank):
                self._suspected.discard(rank)
                passed = await self._try_while_it_exists(rank, next(prompts))
                dead_in_a_row = dead_in_a_row + 1 if passed is False else 0
                if passed or dead_in_a_row == len(PROMPTS):
                    await self._set_failing(rank, not passed)
                await asyncio.sleep(BROKEN_PAUSE_SECONDS if rank in self.failing else PAUSE_SECONDS)
        finally:
            # An engine that elastic scaling has removed would never pass, and so page for ever.
            del self._watches[rank]
            self.failing.discard(rank)
            CANARY_FAILING.set(bool(self.failing))

    def _exists(self, rank: int) -> bool:
        return not self._llm.errored and rank in engine_ranks(self._llm)

    async def _try_while_it_exists(self, rank: int, text: str) -> bool | None:
        """An engine that is removed meanwhile never answers."""
        attempt = asyncio.create_task(self._try(rank, text))
        while not attempt.done() and self._exists(rank):
            await asyncio.wait([attempt], timeout=PAUSE_SECONDS)
        return None if attempt.cancel() else attempt.result()

    async def _try(self, rank: int, text: str) -> bool | None:
        """None where it proves nothing, as when the engine is asleep, full or being updated."""
        llm, request_id = self._llm, f"safe-sampler-canary-{uuid.uuid4().hex}"
        tokens = llm.tokenizer.encode(text) if llm.tokenizer else list(text.encode())
        tokens = tokens[: llm.model_config.max_model_len - NUM_TOKENS]
        # Greedy, but not by temperature 0, which `--return-sampling-mask` refuses.
        params = SamplingParams(
            top_k=1, max_tokens=NUM_TOKENS, ignore_eos=True, skip_reading_prefix_cache=True
        )
        finish_reason = None
        llm.output_processor.canary_ids.add(request_id)
        try:
            async for output in llm.generate(
                {"type": "token", "prompt_token_ids": tokens},
                params,
                request_id,
                data_parallel_rank=engine_ranks(llm).index(rank),
            ):
                finish_reason = output.outputs[0].finish_reason
        except InvalidLogitsError:
            return False if rank in self._suspected else None
        except Exception as error:
            if not self._warned:
                logger.warning("safe sampler: a canary could not run: %r", error.__cause__ or error)
            self._warned = True
        finally:
            llm.output_processor.canary_ids.remove(request_id)
        return finish_reason == "length" or None

    async def _set_failing(self, rank: int, failing: bool) -> None:
        if failing == (rank in self.failing):
            return
        self.failing ^= {rank}
        CANARY_FAILING.set(bool(self.failing))
        await engine_status(self._llm, rank, failing)
        if failing:
            logger.error("safe sampler: engine %d fails its canary; /health_generate is 503", rank)
        else:
            logger.info("safe sampler: engine %d passes its canary again", rank)
