"""What the tables and kernels of vLLM's workers can hold."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable
from itertools import chain
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np
from vllm import envs

from vllm_safe_sampler.frontend.admission.refusal import refusal

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.sampling_params import SamplingParams
    from vllm.v1.engine import EngineCoreRequest

# A logit times this, at the lowest temperature, is finite in float32.
MAX_PENALTY = 1e30
_MAX_FLOAT32, _MIN_FLOAT32 = float(np.finfo(np.float32).max), float(np.finfo(np.float32).tiny)
_MAX_INT32 = 2**31 - 1
_SEEDS = range(-(2**63), 2**63)


def fit_request(request: EngineCoreRequest, config: VllmConfig) -> None:
    """Gives an extreme value the form in which a worker can hold it, and refuses the rest."""
    if request.lora_request is not None and request.lora_request.lora_int_id > _MAX_INT32:
        raise refusal("lora_int_id", f"must be at most {_MAX_INT32}")
    if (params := request.sampling_params) is None:
        return
    vocab_size = config.model_config.get_vocab_size()
    check_counts(params)
    _check_token_ids(params, vocab_size)
    _check_transfer_params(params, config)
    _fit_integers(params, vocab_size, config.model_config.max_model_len)
    _fit_floats(params)


def check_n(n: int) -> None:
    """vLLM checks `n` on construction only, and builds all children before it sends the first."""
    if n != 1 and not 1 <= n <= envs.VLLM_MAX_N_SEQUENCES:
        raise refusal("n", f"must be from 1 to {envs.VLLM_MAX_N_SEQUENCES}")


def check_bad_words(words: list[str]) -> None:
    """The tokenizer meets a lone surrogate with a TypeError that names nothing."""
    try:
        "".join(words).encode()
    except UnicodeEncodeError:
        raise refusal("bad_words", "must be valid Unicode") from None


def check_counts(params: SamplingParams) -> None:
    """A worker raises on more than its tables hold."""
    tables = _logit_bias_tables()
    _check_count("allowed_token_ids", params.allowed_token_ids, tables.MAX_NUM_ALLOWED_TOKEN_IDS)
    _check_count("logit_bias", params.logit_bias, tables.MAX_NUM_LOGIT_BIAS_TOKENS)
    if params.min_tokens:
        what = "tokens with min_tokens, counting the model's own end tokens"
        stop_ids = params.all_stop_token_ids
        _check_count("stop_token_ids", stop_ids, tables.MAX_NUM_STOP_TOKEN_IDS, what)
    if words := params.bad_words_token_ids:
        _check_count("bad_words", words, envs.VLLM_MAX_NUM_BAD_WORDS, "words")
        _check_count("bad_words", [*chain(*words)], envs.VLLM_MAX_BAD_WORDS_TOTAL_TOKENS)


def _check_token_ids(params: SamplingParams, vocab_size: int) -> None:
    # Kernels write to these ids unchecked: one past the row lands in a neighbour's logits.
    # A tokenizer can be larger than its model, and callers can set private fields.
    if words := params.bad_words_token_ids:
        if not all(words):
            raise refusal("bad_words", "must not hold a word without tokens")
        _check_ids("bad_words", chain(*words), vocab_size)
    if params.min_tokens:
        _check_ids("stop_token_ids", params.all_stop_token_ids, vocab_size)


def _check_transfer_params(params: SamplingParams, config: VllmConfig) -> None:
    # `vllm_xargs` can put anything under these keys. vLLM reads them as dicts, and the frontend
    # decodes what a connector sends back as a dict with string keys.
    names = ["kv_transfer_params", *(["ec_transfer_params"] if config.ec_transfer_config else [])]
    for name in names:
        value = (params.extra_args or {}).get(name) or {}
        if not isinstance(value, dict) or not all(isinstance(key, str) for key in value):
            raise refusal(name, "must be an object with string keys")


def _fit_integers(params: SamplingParams, vocab_size: int, max_model_len: int) -> None:
    # Child i of a request gets `seed + i`. No remainder is -1, which vLLM reads as no seed.
    if params.seed is not None and params.seed not in _SEEDS:
        params.seed %= _SEEDS.stop
    most_tokens = _MAX_INT32 - max_model_len  # Workers add the prompt's length, in int32.
    ceilings = {
        "top_k": vocab_size,
        "logprobs": vocab_size,  # --max-logprobs may exceed the vocabulary.
        "prompt_logprobs": vocab_size,
        "max_tokens": most_tokens,
        "min_tokens": most_tokens,
        "thinking_token_budget": most_tokens,
        "stream_interval": most_tokens,
    }
    for name, ceiling in ceilings.items():
        if (getattr(params, name, None) or 0) > ceiling:
            setattr(params, name, ceiling)


def _fit_floats(params: SamplingParams) -> None:
    if 0 < params.top_p < _MIN_FLOAT32:  # A worker would hold 0, which keeps no token.
        params.top_p, params.top_k = 1.0, 1
    if params.repetition_penalty > 0:
        penalty = min(params.repetition_penalty, MAX_PENALTY)
        params.repetition_penalty = max(penalty, 1 / MAX_PENALTY)
    if biases := params.logit_bias:
        if any(bias != bias for bias in biases.values()):
            raise refusal("logit_bias", "must not hold NaN")
        # Biases are added after masks, and -inf + inf is NaN. A finite bias leaves a ban a ban.
        if max(biases.values()) > _MAX_FLOAT32:
            params.logit_bias = {token: min(bias, _MAX_FLOAT32) for token, bias in biases.items()}


@functools.cache
def _logit_bias_tables() -> ModuleType:
    from vllm.platforms import current_platform

    if current_platform.is_cpu():  # An engine in this process needs its patches made first.
        import vllm.v1.worker.cpu.shm  # noqa: F401
    from vllm.v1.worker.gpu.sample import logit_bias

    return logit_bias


def _check_count(
    name: str, items: Collection[object] | None, most: int, what: str = "tokens"
) -> None:
    if items is not None and len(items) > most:
        raise refusal(name, f"may hold at most {most} {what}, but has {len(items)}")


def _check_ids(name: str, token_ids: Iterable[int], vocab_size: int) -> None:
    if not all(0 <= token_id < vocab_size for token_id in token_ids):
        raise refusal(name, f"has a token outside the model's vocabulary of {vocab_size}")
