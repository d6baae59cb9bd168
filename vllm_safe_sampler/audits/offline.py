"""`audit`: a second opinion on outputs that a program holds."""

from __future__ import annotations

import inspect
import itertools
import math
from collections.abc import Awaitable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

import msgspec
from vllm.outputs import RequestOutput

from vllm_safe_sampler.audits.orders import NUM_TOKENS_COMPARED, Rollout, Scale
from vllm_safe_sampler.audits.sources import Source, source_of
from vllm_safe_sampler.contract.audits import Audit
from vllm_safe_sampler.frontend.engines import call_engine, call_only_engine, engine_ranks
from vllm_safe_sampler.frontend.queries import protected_engine

if TYPE_CHECKING:
    from vllm.config import ModelConfig
    from vllm.entrypoints.llm import LLM
    from vllm.logprobs import Logprob
    from vllm.outputs import CompletionOutput
    from vllm.v1.engine.async_llm import AsyncLLM

_METHOD = "safe_sampler_audit"
Audits = list[list[Audit]]


def audit(llm: LLM | AsyncLLM, outputs: Iterable[RequestOutput]) -> Audits | Awaitable[Audits]:
    """Replays what `llm` generated with `logprobs`. Item `[i][j]` is for `outputs[i].outputs[j]`.

    For an `AsyncLLM`, await the result.
    """
    engine, outputs = protected_engine(llm), list(outputs)
    if wrong := [type(it).__name__ for it in outputs if not isinstance(it, RequestOutput)]:
        raise TypeError(f"Expected what `generate` returns, not {wrong[0]}.")
    if engine.vllm_config.parallel_config.data_parallel_size > 1:
        raise ValueError(
            "Outputs do not say which data-parallel engine wrote them. Set SAFE_SAMPLER_AUDIT, "
            "and each engine audits its own."
        )
    rollouts = msgspec.to_builtins(
        [_rollout(output, it, engine.model_config) for output in outputs for it in output.outputs]
    )

    def nested(answer: list[Any]) -> Audits:
        audits = (Audit(*fields) for fields in answer)
        return [list(itertools.islice(audits, len(output.outputs))) for output in outputs]

    async def ask() -> Audits:
        return nested(await call_engine(engine, engine_ranks(engine)[0], _METHOD, rollouts))

    if inspect.iscoroutinefunction(engine.collective_rpc):
        return ask()
    if engine.has_unfinished_requests():
        raise ValueError("Finish this engine's requests first, or their outputs could be lost.")
    return nested(call_only_engine(engine, _METHOD, rollouts))


def _rollout(
    output: RequestOutput, completion: CompletionOutput, config: ModelConfig
) -> Rollout | None:
    """None if it cannot be compared."""
    tokens, prompt = list(map(int, completion.token_ids)), output.prompt_token_ids
    if not tokens:
        return None
    if completion.logprobs is None:
        raise ValueError("Only outputs with logprobs can be audited: set `logprobs` to 0 or more.")
    if len(completion.logprobs) != len(tokens):
        raise ValueError(
            f"Request {output.request_id!r} has {len(tokens)} tokens, "
            f"but logprobs for {len(completion.logprobs)}."
        )
    source = source_of(completion)
    if source is None or not source["is_whole"] or (scale := _scale(source, config)) is None:
        return None
    if not (rows := _comparable(completion.logprobs))[0]:
        return None
    token_ids, prompt = [[token for token, _ in row] for row in rows], list(map(int, prompt))
    # One of these would kill the engine.
    every_token = [*prompt, *tokens, *itertools.chain.from_iterable(token_ids)]
    is_known = 0 <= min(every_token) <= max(every_token) < config.get_vocab_size()
    if not (is_known and 0 < len(prompt) <= config.max_model_len - len(tokens)):
        raise ValueError(f"This model cannot have written request {output.request_id!r}.")
    return Rollout(
        output.request_id,
        prompt,
        tokens,
        token_ids,
        [[score for _, score in row] for row in rows],
        output.lora_request,
        source["cache_salt"],
        output.num_cached_tokens or 0,
        source["began_at"],
        *scale,
    )


def _scale(source: Source, config: ModelConfig) -> Scale | None:
    """None where a mask or a processor has changed the scores, which a replay cannot redo."""
    stage, _, kind = config.logprobs_mode.partition("_")
    is_logits, is_processed = kind == "logits", stage == "processed"
    # A mask moves every other token's logprob, and no other token's logit.
    is_masked = source["has_grammar"] or config.masked_token_ids
    is_masked = is_masked or (is_processed and source["has_filters"])
    is_changed = is_processed and (source["has_processors"] or config.logits_processors)
    if is_changed or (is_masked and not is_logits):
        return None
    return Scale((is_processed and source["temperature"]) or 1.0, is_logits)


def _comparable(logprobs: Iterable[Mapping[int, Logprob]]) -> list[list[tuple[int, float]]]:
    """Equally many tokens and scores for each position. vLLM lists the sampled token first."""
    rows = [
        [(int(token), float(it.logprob)) for token, it in scores.items() if it.logprob != -math.inf]
        for scores in logprobs
    ]
    width = min(NUM_TOKENS_COMPARED, *map(len, rows))
    return [row[:width] for row in rows]
