"""The two errors that a client can get, and what they say."""

import math
from typing import Any

from vllm_safe_sampler.contract.verdict import Verdict

INVALID_LOGITS = "invalid_logits"
NO_ALLOWED_TOKEN = "no_allowed_token"
ERROR_NAMES = (INVALID_LOGITS, NO_ALLOWED_TOKEN)


def invalid_logits(verdict: Verdict, where: str, recomputed: bool, wider_dtype: str | None) -> str:
    what = (
        "a few NaN logits, which policy strict does not repair,"
        if verdict == Verdict.DAMAGED
        else "NaN or infinite logits"
    )
    history = "also after recomputing" if recomputed else "and the request has no retries left"
    hint = f" float16 overflows easily: try --dtype {wider_dtype}." if wider_dtype else ""
    return (
        f"{INVALID_LOGITS}: the model produced {what} at {where}, {history}.{hint} "
        "To find the cause, run `python -m vllm_safe_sampler.doctor MODEL` with this prompt."
    )


def no_allowed_token(where: str, constraints: list[str]) -> str:
    return (
        f"{NO_ALLOWED_TOKEN}: at {where}, every token is banned by {' and '.join(constraints)}. "
        "Relax the request's constraints."
    )


def position_name(position: int, prompt_length: int) -> str:
    if position < prompt_length:
        return f"prompt position {position}"
    return f"output position {position - prompt_length}"


def constraints_at(params: Any, output_position: int, model_config: Any) -> list[str]:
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
    return [name for name, value in active.items() if value] or ["the sampling parameters"]


_BANNING_BIAS = math.sqrt(3.4e38)  # Scaling may take a bias this low to -inf in float32.
