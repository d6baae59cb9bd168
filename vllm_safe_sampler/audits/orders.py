"""What an audit sends between processes: to the engine, on to its workers, and back."""

from typing import NamedTuple

import msgspec
import numpy as np
from vllm.lora.request import LoRARequest

NUM_TOKENS_COMPARED = 16  # At each position: the likeliest ones, as it was served.

# Orders ride on `SchedulerOutput` under this name, where no client can put one. vLLM's answer
# has no room for a new field, so scores come back among the guard's reports, under this key.
ORDERS = "safe_sampler_orders"
SCORES = 0


class Rollout(msgspec.Struct):
    """A completion that a user has brought to `audit`."""

    request_id: str
    prompt_token_ids: list[int]
    output_token_ids: list[int]
    token_ids: list[list[int]]  # Those that have a score, at each position.
    scores: list[list[float]]
    adapter: LoRARequest | None
    cache_salt: str | None
    num_cached_tokens: int
    began_at: float
    temperature: float
    is_logits: bool


class Scale(NamedTuple):
    """What a score is. Only outputs that a user brings to `audit` have another than logprobs."""

    temperature: float = 1.0
    is_logits: bool = False


class Order(NamedTuple):
    adapter_id: int
    # The tokens to score in each of the request's last rows. None asks for the likeliest ones, in
    # every row that is sampled from.
    token_ids: np.ndarray | None = None
    next_token: int | None = None  # Takes the place of the sampled one.
    scale: Scale = Scale()


class Scores(NamedTuple):
    token_ids: np.ndarray  # [rows, tokens]
    values: np.ndarray
    weights_changed_at: float  # By the wall clock.
