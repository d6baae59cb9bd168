"""Refuses sampling parameters that would overflow, or raise in the engine or on a worker."""

import contextlib
import functools
import math
from collections.abc import Callable, Collection, Iterable
from itertools import chain
from typing import Any

import msgspec
import numpy as np
from vllm import envs
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import SamplingParams
from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder

# A bias and a penalty of this size, at the lowest temperature, leave a logit finite in float32.
MAX_SCALE = 1e15
_INT32, _INT64 = np.iinfo(np.int32), np.iinfo(np.int64)


def from_optional(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> SamplingParams:
    """HTTP routes come here before a stream has begun, while they can still answer 400."""
    # vLLM would clamp NaN to -100.
    if any(bias != bias for bias in (kwargs.get("logit_bias") or {}).values()):
        raise _refusal("logit_bias", "must not hold NaN")
    params = stock(*args, **kwargs)
    _check_values(params)
    return params


def process_inputs(stock: Callable[..., Any], processor: Any, *args: Any, **kwargs: Any) -> Any:
    """Every request comes here, and leaves with its stop tokens and bad words filled in."""
    request = stock(processor, *args, **kwargs)
    if (params := request.sampling_params) is not None:
        _check_values(params)
        _check_against_model(params, processor.model_config)
        _check_decoding(params)
    return request


def _check_values(params: SamplingParams) -> None:
    limits = _worker_limits()
    _check_count("allowed_token_ids", params.allowed_token_ids, limits.MAX_NUM_ALLOWED_TOKEN_IDS)
    _check_count("logit_bias", params.logit_bias, limits.MAX_NUM_LOGIT_BIAS_TOKENS)
    if params.min_tokens:
        what = "tokens with min_tokens, counting the model's own end tokens"
        stop_ids = params.all_stop_token_ids
        _check_count("stop_token_ids", stop_ids, limits.MAX_NUM_STOP_TOKEN_IDS, what)
    for bias in (params.logit_bias or {}).values():
        _check_range("logit_bias", bias, -math.inf, MAX_SCALE)  # -inf is a ban.
    _check_range("repetition_penalty", params.repetition_penalty, 1 / MAX_SCALE, MAX_SCALE)
    _check_range("top_p", params.top_p, float(np.finfo(np.float32).tiny), 1)
    _check_range("top_k", params.top_k, -1, _INT64.max)
    _check_range("seed", params.seed, _INT64.min, _INT64.max)


def _check_against_model(params: SamplingParams, model_config: Any) -> None:
    vocab_size = model_config.get_vocab_size()
    for name in "logprobs", "prompt_logprobs":  # --max-logprobs may exceed the vocabulary.
        _check_range(name, getattr(params, name), -1, vocab_size)
    # Workers add the prompt's length to this, in int32.
    _check_range("max_tokens", params.max_tokens, 0, _INT32.max - model_config.max_model_len)
    # Kernels write to these ids unchecked: one past the row lands in a neighbour's logits.
    # A tokenizer can be larger than its model, and token-in routes accept private fields.
    bad_words = params.bad_words_token_ids or []
    bad_tokens = list(chain.from_iterable(bad_words))
    _check_count("bad_words", bad_words, envs.VLLM_MAX_NUM_BAD_WORDS, "words")
    _check_count("bad_words", bad_tokens, envs.VLLM_MAX_BAD_WORDS_TOTAL_TOKENS)
    if not all(bad_words):
        raise _refusal("bad_words", "must not hold a word without tokens")
    _check_ids("bad_words", bad_tokens, vocab_size)
    if params.min_tokens:
        _check_ids("stop_token_ids", params.all_stop_token_ids, vocab_size)


def _check_decoding(params: SamplingParams) -> None:
    """The engine decodes and validates requests again, on a thread that an error ends for good.

    That catches `max_tokens=10.0`, and any field that was changed after construction.
    """
    try:
        # What cannot be encoded fails in the caller, or stays in this process.
        with contextlib.suppress(TypeError):
            MsgpackDecoder(SamplingParams).decode(MsgpackEncoder().encode(params))
    except (msgspec.ValidationError, OverflowError) as error:
        raise VLLMValidationError(f"Invalid sampling parameter: {error}") from None


@functools.cache
def _worker_limits() -> Any:
    from vllm.platforms import current_platform

    if current_platform.is_cpu():  # An engine in this process needs its patches made first.
        import vllm.v1.worker.cpu.shm  # noqa: F401
    from vllm.v1.worker.gpu.sample import logit_bias

    return logit_bias


def _check_count(name: str, items: Collection[Any] | None, most: int, what: str = "tokens") -> None:
    if items is not None and len(items) > most:
        raise _refusal(name, f"may hold at most {most} {what}, but has {len(items)}")


def _check_range(name: str, value: float | None, low: float, high: float) -> None:
    if value is not None and not low <= value <= high:
        raise _refusal(name, f"must be a number from {low:.10g} to {high:.10g}")


def _check_ids(name: str, token_ids: Iterable[int], vocab_size: int) -> None:
    if not all(0 <= token_id < vocab_size for token_id in token_ids):
        raise _refusal(name, f"has a token outside the model's vocabulary of {vocab_size}")


def _refusal(name: str, problem: str) -> VLLMValidationError:
    return VLLMValidationError(f"{name} {problem}.", parameter=name)
