"""One short request of the server's own, to one engine."""

from __future__ import annotations

import asyncio
import functools
import uuid
from enum import Enum, auto
from typing import TYPE_CHECKING

from vllm.sampling_params import SamplingParams

from vllm_safe_sampler.attach.seams import logger
from vllm_safe_sampler.frontend.engines import engine_ranks
from vllm_safe_sampler.frontend.errors import InvalidLogitsError
from vllm_safe_sampler.frontend.outputs import error_of

if TYPE_CHECKING:
    from vllm.inputs import EngineInput
    from vllm.v1.engine.async_llm import AsyncLLM

# No word is in all of them, so that one bad embedding cannot condemn an engine.
PROMPTS = ("The sky is blue", "Count to ten", "Good morning, friend")
NUM_TOKENS = 2  # So that a decode step runs as well as a prefill.


class Result(Enum):
    PASSED = auto()
    FAILED = auto()
    REFUSED = auto()  # It has had its chance, and proves nothing.
    INTERRUPTED = auto()  # It must run again.
    ASLEEP = auto()


async def send_canary(llm: AsyncLLM, rank: int, text: str) -> Result:
    request_id = f"safe-sampler-canary-{uuid.uuid4().hex}"
    llm.output_processor.canary_ids.add(request_id)
    try:
        tokens = llm.tokenizer.encode(text) if llm.tokenizer else list(text.encode())
        tokens = tokens[: llm.model_config.max_model_len - NUM_TOKENS]
        send = _pool if llm.model_config.runner_type == "pooling" else _generate
        prompt = {"type": "token", "prompt_token_ids": tokens}
        return await send(llm, prompt, request_id, engine_ranks(llm).index(rank))
    except asyncio.CancelledError:
        await llm.abort(request_id)
        raise
    except InvalidLogitsError:
        return Result.FAILED
    except Exception as error:
        return _refused(repr(error.__cause__ or error))
    finally:
        llm.output_processor.canary_ids.remove(request_id)


async def _generate(llm: AsyncLLM, prompt: EngineInput, request_id: str, engine: int) -> Result:
    if llm.model_config.is_encoder_decoder or "generate" not in await llm.get_supported_tasks():
        return _refused("the model needs more than text")
    # Greedy, but not by temperature 0, which `--return-sampling-mask` refuses.
    params = SamplingParams(
        top_k=1, max_tokens=NUM_TOKENS, ignore_eos=True, skip_reading_prefix_cache=True
    )
    finish_reason = None
    async for output in llm.generate(prompt, params, request_id, data_parallel_rank=engine):
        finish_reason = output.outputs[0].finish_reason
    if finish_reason == "abort":
        return Result.INTERRUPTED
    return Result.PASSED if finish_reason == "length" else Result.REFUSED


async def _pool(llm: AsyncLLM, prompt: EngineInput, request_id: str, engine: int) -> Result:
    from vllm.pooling_params import PoolingParams

    task = llm.model_config.get_pooling_task(await llm.get_supported_tasks())
    if task in (None, "plugin"):
        return _refused("the model needs more than text")
    params = PoolingParams(task=task, skip_reading_prefix_cache=True)
    # Not through `encode`, which cannot choose an engine.
    collector = await llm.add_request(request_id, prompt, params, data_parallel_rank=engine)
    output = (await collector.get()).outputs
    if error_of(output):
        return Result.FAILED
    was_aborted = output.data.shape == (0,)
    return Result.INTERRUPTED if was_aborted else Result.PASSED


@functools.lru_cache(maxsize=16)  # So that each cause is logged once.
def _refused(cause: str) -> Result:
    logger.warning("safe sampler: a canary could not run: %s", cause)
    return Result.REFUSED
