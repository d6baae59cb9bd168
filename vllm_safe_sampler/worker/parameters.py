"""Raises as a request is taken on, for values that vLLM would only trip over later in the step.

By then no one request could be blamed. Admission has ruled them all out, where it runs.
"""

from __future__ import annotations

import math
import operator
from itertools import chain
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vllm.sampling_params import SamplingParams


def require_usable(params: SamplingParams, vocab_size: int) -> None:
    for count in params.logprobs, params.prompt_logprobs:
        if count is not None and operator.index(count) > vocab_size:
            raise ValueError("more logprobs than tokens")
    # Kernels write to these unchecked: one past the row lands in a neighbour's logits.
    token_ids = [
        *(params.allowed_token_ids or ()),
        *(params.logit_bias or ()),
        *chain.from_iterable(params.bad_words_token_ids or ()),
        *(params.all_stop_token_ids if params.min_tokens else ()),
    ]
    if token_ids and not 0 <= min(token_ids) <= max(map(operator.index, token_ids)) < vocab_size:
        raise IndexError("a token outside the vocabulary")
    # These would spoil the row, and the model would get the blame.
    penalties = params.repetition_penalty, params.frequency_penalty, params.presence_penalty
    scales = params.temperature, *penalties, *(params.logit_bias or {}).values()
    if any(map(math.isnan, scales)):
        raise ValueError("NaN")
    if not isinstance(params.extra_args, dict | None):
        raise TypeError("no dict")
