"""Readiness: after a request fails, the server's own prompts tell whether its engine is broken."""

import asyncio
import contextvars
import itertools
import uuid
import weakref
from collections.abc import Callable
from typing import Any

from vllm.sampling_params import SamplingParams
from vllm.v1.engine.exceptions import EngineUnhealthyError

from vllm_safe_sampler.attach.seams import UnprotectedError, logger
from vllm_safe_sampler.engine.startup import generates, identity
from vllm_safe_sampler.frontend.errors import InvalidLogitsError
from vllm_safe_sampler.frontend.metrics import CANARY_FAILING

# No word is in all of them, so that one bad embedding cannot condemn an engine.
PROMPTS = ("The sky is blue", "Count to ten", "Good morning, friend")
PAUSE_SECONDS = 1.0
BROKEN_PAUSE_SECONDS = 3.0


def attach_canary(stock: Callable[..., None], llm: Any, *args: Any, **kwargs: Any) -> None:
    stock(llm, *args, **kwargs)
    llm.safe_sampler_canary = Canary(llm)
    llm.output_processor.on_invalid_logits = llm.safe_sampler_canary.suspect


async def check_engines(stock: Callable[..., Any], llm: Any) -> Any:
    """Hooks the server's first call to its engines, which other machines may have started."""
    if generates(llm.vllm_config) and not llm.safe_sampler_canary.engines_checked:
        for rank in llm.engine_core.get_engine_ranks():
            try:
                theirs, _ = await _engine_status(llm, rank)
            except Exception as error:
                raise UnprotectedError(f"engine {rank} runs without it ({error})") from error
            if theirs != identity():
                raise UnprotectedError(f"engine {rank} runs {theirs}, not {identity()}")
        llm.safe_sampler_canary.engines_checked = True
    return await stock(llm)


async def check_health_generate(stock: Callable[..., Any], llm: Any, timeout_s: float) -> None:
    await stock(llm, timeout_s)
    if not generates(llm.vllm_config):
        return
    ranks = llm.engine_core.get_engine_ranks()
    statuses = await asyncio.gather(*(_engine_status(llm, rank) for rank in ranks))
    if broken := [rank for rank, (_, is_broken) in zip(ranks, statuses, strict=True) if is_broken]:
        raise EngineUnhealthyError(
            f"The model gives NaN or infinite logits for ordinary prompts (engine ranks: {broken})",
            reason="invalid_logits",
            engine_ranks=broken,
        )


async def _engine_status(llm: Any, rank: int, *broken: bool) -> tuple[str, bool]:
    engine = rank.to_bytes(2, "little")
    return await llm.engine_core._call_utility_async("safe_sampler_status", *broken, engine=engine)


class Canary:
    def __init__(self, llm: Any) -> None:
        self._llm = weakref.proxy(llm)  # vLLM shuts an engine down when it is collected.
        self._watches: dict[int, asyncio.Task[None]] = {}
        self._suspected: set[int] = set()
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
            while (rank in self._suspected or rank in self.failing) and not self._llm.errored:
                self._suspected.discard(rank)
                passed = await self._try(rank, next(prompts))
                dead_in_a_row = dead_in_a_row + 1 if passed is False else 0
                if passed or dead_in_a_row == len(PROMPTS):
                    await self._set_failing(rank, not passed)
                await asyncio.sleep(BROKEN_PAUSE_SECONDS if rank in self.failing else PAUSE_SECONDS)
        finally:
            del self._watches[rank]

    async def _try(self, rank: int, text: str) -> bool | None:
        """None where it proves nothing, as when the engine is asleep, full or being updated."""
        llm = self._llm
        tokens = llm.tokenizer.encode(text) if llm.tokenizer else list(text.encode())
        # Two tokens, so that a decode step runs as well as a prefill.
        params = SamplingParams(
            temperature=0, max_tokens=2, ignore_eos=True, skip_reading_prefix_cache=True
        )
        finish_reason = None
        try:
            async for output in llm.generate(
                {"type": "token", "prompt_token_ids": tokens},
                params,
                f"safe-sampler-canary-{uuid.uuid4().hex}",
                data_parallel_rank=llm.engine_core.get_engine_ranks().index(rank),
            ):
                finish_reason = output.outputs[0].finish_reason
        except InvalidLogitsError:
            return False if rank in self._suspected else None
        except Exception as error:
            logger.debug("safe sampler: the canary could not run: %r", error)
        return finish_reason == "length" or None

    async def _set_failing(self, rank: int, failing: bool) -> None:
        if failing == (rank in self.failing):
            return
        self.failing ^= {rank}
        CANARY_FAILING.set(bool(self.failing))
        await _engine_status(self._llm, rank, failing)
        if failing:
            logger.error("safe sampler: engine %d fails its canary; /health_generate is 503", rank)
        else:
            logger.info("safe sampler: engine %d passes its canary again", rank)
