"""The errors that a client can get, and what they say."""

import math
from enum import StrEnum
from typing import TYPE_CHECKING

from vllm_safe_sampler.contract.verdict import Verdict

if TYPE_CHECKING:
    import torch
    from vllm.config import ModelConfig
    from vllm.sampling_params import SamplingParams

INVALID_LOGITS = "invalid_logits"
NO_ALLOWED_TOKEN = "no_allowed_token"
INVALID_PARAMETERS = "invalid_parameters"
INVALID_OUTPUT = "invalid_output"
ERROR_NAMES = (INVALID_LOGITS, NO_ALLOWED_TOKEN, INVALID_PARAMETERS, INVALID_OUTPUT)
MODEL_ERRORS = (INVALID_LOGITS, INVALID_OUTPUT)  # The others are the request's own doing.

_DEAD = "NaN, infinite or all-equal logits"
_BANNING_BIAS = math.sqrt(3.4e38)  # Scaling may take a bias this low to -inf in float32.


class WhyNoRetry(StrEnum):
    RETURNED = "also after recomputing"
    EXHAUSTED = "and the request has no retries left"
    UNSAFE = "and this server's KV connector cannot recompute a request"


class WhyNoRepair(StrEnum):
    STRICT = "which policy strict does not repair"
    UNTOLD = "which are not repaired because this kind of reply could not say so"


def wider_dtype(dtype: "torch.dtype | str", has_bfloat16: bool) -> str | None:
    """What to try where this dtype overflows. Of those that models run in, only float16 does."""
    if str(dtype) not in ("float16", "torch.float16"):
        return None
    return "bfloat16" if has_bfloat16 else "float32"


def overflow_advice(wider: str | None, offers_scaling: bool) -> str | None:
    """The options to try, given `wider_dtype`."""
    return wider and f"--dtype {wider}{' or --safe-float16' if offers_scaling else ''}"


def model_fault(where: str, what: str = "NaN or infinite logits") -> str:
    """How each `invalid_logits` message begins."""
    return f"{INVALID_LOGITS}: the model produced {what} at {where}"


def invalid_logits(
    verdict: Verdict,
    where: str,
    why_no_retry: WhyNoRetry,
    why_no_repair: WhyNoRepair | None,
    advice: str | None,
) -> str:
    if verdict != Verdict.DAMAGED:
        opening = model_fault(where, _DEAD)
    else:
        why = f", {why_no_repair}," if why_no_repair else ""
        opening = model_fault(where, f"a few NaN logits{why}")
    return f"{opening}, {why_no_retry}.{_what_to_try(advice)}"


def weights_discarded(where: str) -> str:
    return (
        f"{model_fault(where, _DEAD)}. A level-2 sleep has discarded its weights: load them again."
    )


def invalid_output(why_no_retry: WhyNoRetry, advice: str | None) -> str:
    opening = f"{INVALID_OUTPUT}: the model produced NaN or infinite values"
    return f"{opening}, {why_no_retry}.{_what_to_try(advice)}"


def naming_input(message: str, input_name: str) -> str:
    """For `invalid_output`. The engine does not know a request's place in its batch."""
    return message.replace(": ", f": for {input_name}, ", 1)


def encoding_overflow(input_name: str, embed_dtype: str) -> str:
    return f"{embed_dtype} cannot hold the output for {input_name}. Ask for float32"


def _what_to_try(advice: str | None) -> str:
    hint = f" float16 overflows easily: try {advice}." if advice else ""
    return (
        f"{hint} To find the cause, run `python -m vllm_safe_sampler.doctor MODEL` "
        "with this prompt."
    )


def no_allowed_token(where: str, constraints: list[str]) -> str:
    culprits = " and ".join(constraints) or "the sampling parameters"
    return (
        f"{NO_ALLOWED_TOKEN}: at {where}, every token is banned by {culprits}. "
        "Relax the request's constraints."
    )


def invalid_parameters(parameter: str, error: Exception) -> str:
    """Only the error's type: its text may hold the user's, or a path on the server."""
    return (
        f"{INVALID_PARAMETERS}: the engine could not take on this request's {parameter} "
        f"({type(error).__name__}). Correct it, or leave it out."
    )


def position_name(position: int, prompt_length: int) -> str:
    if position < prompt_length:
        return f"prompt position {position}"
    return f"output position {position - prompt_length}"


def constraints_at(
    params: "SamplingParams", output_position: int, model_config: "ModelConfig"
) -> list[str]:
    """The names of what can ban a token there. Their values may be the user's text."""
    active = {
        "allowed_token_ids": params.allowed_token_ids,
        "bad_words": params.bad_words_token_ids,
        "min_tokens": output_position < params.min_tokens,
        "structured_outputs (the grammar or response format)": params.structured_outputs,
        "logit_bias": min((params.logit_bias or {0: 0}).values()) < -_BANNING_BIAS,
        "the server's masked_token_ids": model_config.masked_token_ids,
        "the server's logits processors": model_config.logits_processors,
    }
    return [name for name, value in active.items() if value]
