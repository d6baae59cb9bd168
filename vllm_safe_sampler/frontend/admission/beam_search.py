"""Refuses the constraints that vLLM's beam search would drop from an HTTP request."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from vllm_safe_sampler.frontend.admission.refusal import refusal
from vllm_safe_sampler.frontend.reply import current_reply

if TYPE_CHECKING:
    from pydantic import BaseModel
    from vllm.sampling_params import BeamSearchParams

# Whether a field's value, which is not None, bans, forces, reranks or stops at any token.
# Temperature, seed, top_k, top_p and min_p shape a random draw, and beam search makes none.
CONSTRAINS: dict[str, Callable[[Any], bool]] = {
    # Before `structured_outputs`, which vLLM's tool parsers fill in from these two.
    "tool_choice": lambda choice: choice not in ("none", "auto"),
    # On audio routes this is a string, and says how to present the text.
    "response_format": lambda form: getattr(form, "type", "text") != "text",
    "structured_outputs": bool,
    "allowed_token_ids": bool,
    "bad_words": bool,
    "logit_bias": lambda biases: any(biases.values()),
    "stop": bool,
    "stop_token_ids": bool,
    "ignore_eos": bool,
    "min_tokens": bool,
    "presence_penalty": bool,
    "frequency_penalty": bool,
    "repetition_penalty": lambda penalty: penalty != 1,
    "repetition_detection": lambda detection: detection.max_pattern_size > 0,
    "thinking_token_budget": lambda budget: True,
    "vllm_xargs": bool,  # For custom logits processors.
}


def check(
    stock: Callable[..., BeamSearchParams], request: BaseModel, *args: Any, **kwargs: Any
) -> BeamSearchParams:
    params = stock(request, *args, **kwargs)
    for name, constrains in CONSTRAINS.items():
        value = getattr(request, name) if name in type(request).model_fields else None
        if value is not None and constrains(value) and getattr(params, name, None) != value:
            raise refusal(name, "is not supported with use_beam_search, which would ignore it")
    if reply := current_reply.get():
        reply.is_beam_search = True
    return params
