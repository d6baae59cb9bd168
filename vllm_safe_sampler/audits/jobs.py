"""Requests whose rows are scored: a client's as it is served, and the audit's own."""

from __future__ import annotations

import math
import random
from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
from vllm.sampling_params import SamplingParams
from vllm.v1.request import Request

from vllm_safe_sampler.audits.orders import Order, Scale, Scores
from vllm_safe_sampler.contract.audits import Skip

if TYPE_CHECKING:
    from vllm.config import ModelConfig

PROBE_PROMPT_LENGTH, PROBE_LENGTH = 8, 32
_LOWEST_PRIORITY = 2**63


@dataclass
class Case:
    """A finished request, and the scores with which its output was served."""

    request: Request
    token_ids: np.ndarray  # [output position, tokens]
    scores: np.ndarray
    began_at: float  # If the weights have changed after this time, a rerun proves nothing.
    # For the log: what it was served with, and a rerun is not.
    num_cached_tokens: int
    had_drafts: bool
    scale: Scale = field(default_factory=Scale)


class Job(ABC):
    def __init__(self, request: Request) -> None:
        self.request = request
        self.adapter_id = request.lora_request.lora_int_id if request.lora_request else 0
        self.skip: Skip | None = None

    @property
    def is_over(self) -> bool:
        return self.skip is not None or self.request.is_finished()

    @property
    @abstractmethod
    def failure(self) -> Skip | None:
        """Once it is over: why its scores are of no use."""

    @abstractmethod
    def order(self, num_scheduled: int, has_drafts: bool) -> Order | None:
        """For the step that has just been scheduled."""

    @abstractmethod
    def take(self, scores: Scores | None) -> None:
        """Once for each order, after vLLM has handled that step."""


class Recording(Job):
    """Keeps the likeliest tokens at each position of a request's output."""

    def __init__(self, request: Request, num_cached_tokens: int = 0) -> None:
        super().__init__(request)
        self._order = Order(self.adapter_id)
        self._token_ids, self._values = array("i"), array("f")  # An array a step would be larger.
        self._length, self._began_at = 0, math.inf
        self._num_cached_tokens, self._had_drafts = num_cached_tokens, False

    @property
    def failure(self) -> Skip | None:
        if self.skip or not self._length:  # It was cancelled, or failed, before its first token.
            return self.skip or Skip.UNSUPPORTED
        return _unless_finite(np.asarray(self._values))

    def order(self, num_scheduled: int, has_drafts: bool) -> Order | None:
        self._had_drafts |= has_drafts
        return None if self.request.is_prefill_chunk else self._order

    def take(self, scores: Scores | None) -> None:
        # The other rows were rejected drafts, came after a stop, or were withheld by the guard.
        num_new = self.request.num_output_tokens - self._length
        if scores is None:
            self.skip = Skip.UNSUPPORTED
        else:
            self._token_ids.extend(scores.token_ids[:num_new].ravel().tolist())
            self._values.extend(scores.values[:num_new].ravel().tolist())
            self._length += num_new
            self._began_at = min(self._began_at, scores.weights_changed_at)

    def case(self) -> Case:
        return Case(
            self.request,
            np.array(self._token_ids, np.int64).reshape(self._length, -1),
            np.array(self._values).reshape(self._length, -1),
            self._began_at,
            self._num_cached_tokens,
            self._had_drafts,
        )


class Rerun(Job):
    """Computes a case again from clean KV, up to output position `end`.

    It prefills the output up to `decode_from`, and goes on one token at a time from there.
    """

    def __init__(self, case: Case, request: Request, decode_from: int, end: int) -> None:
        super().__init__(request)
        self.case, self._end = case, end
        # To vLLM it looks like a request that resumes, which every kind of input can do.
        request.append_output_token_ids(case.request.output_token_ids[:decode_from])
        self._ordered: list[slice] = []  # Output positions, for each step in flight.
        self.scores = np.full_like(case.scores[:end], np.nan)

    @property
    def failure(self) -> Skip | None:
        return self.skip or _unless_finite(self.case.scores) or _unless_finite(self.scores)

    def order(self, num_scheduled: int, has_drafts: bool) -> Order | None:
        if has_drafts:  # vLLM pads a prefill of one token with them, and its rows would shift.
            self.skip = Skip.UNSUPPORTED
        # The row of the last prompt token scores output position 0.
        stop = self.request.num_computed_tokens - self.request.num_prompt_tokens + 1
        if self.skip or not 0 < stop <= self._end:
            return None
        self._ordered.append(rows := slice(max(0, stop - num_scheduled), stop))
        next_token = self.case.request.output_token_ids[stop - 1]
        return Order(self.adapter_id, self.case.token_ids[rows], next_token, self.case.scale)

    def take(self, scores: Scores | None) -> None:
        rows = self._ordered.pop(0)
        if scores is None:
            self.skip = Skip.UNSUPPORTED
        elif scores.weights_changed_at > self.case.began_at:
            self.skip = Skip.WEIGHTS
        else:
            self.scores[rows] = scores.values


def _unless_finite(scores: np.ndarray) -> Skip | None:
    """-inf is a score like any other."""
    return None if (scores < np.inf).all() else Skip.NOT_FINITE


class JobMaker:
    def __init__(
        self, model_config: ModelConfig, get_block_hasher: Callable[[], Any], rng: random.Random
    ) -> None:
        self._rng = rng
        self._model_config, self._get_block_hasher = model_config, get_block_hasher

    def replay(self, case: Case) -> Rerun:
        """One prefill."""
        return self.rerun(case, len(case.scores) - 1, len(case.scores))

    def rerun(self, case: Case, decode_from: int, end: int) -> Rerun:
        served = case.request
        request = self._request(
            served.prompt_token_ids,
            max_tokens=end,
            lora_request=served.lora_request,
            prompt_embeds=served.prompt_embeds,
            prompt_is_token_ids=served.prompt_is_token_ids,
            mm_features=served.mm_features,
        )
        return Rerun(case, request, decode_from, end)

    def probe(self, seed: int) -> Recording:
        """Text of the model's own, which no client has had a hand in."""
        # Most vocabularies begin with their commonest tokens.
        tokens = range(self._model_config.get_vocab_size() // 8)
        length = min(PROBE_PROMPT_LENGTH, self._model_config.max_model_len // 2)
        prompt = random.Random(seed).choices(tokens, k=length)
        return Recording(self._request(prompt, PROBE_LENGTH, seed))

    def _request(
        self, prompt: list[int] | None, max_tokens: int, seed: int = 0, **inputs: Any
    ) -> Request:
        # Without a seed it would draw one, and so change those of clients' requests.
        params = SamplingParams(max_tokens=max_tokens, seed=seed, skip_reading_prefix_cache=True)
        if self._model_config.return_sampling_mask:  # Which takes memory for top-k tokens a row.
            params.top_k = 50
        name = f"safe-sampler-audit-{self._rng.getrandbits(128):x}"
        # With a salt of its own, no client is ever served from its blocks.
        inputs |= {"cache_salt": name, "block_hasher": self._get_block_hasher()}
        return Request(name, prompt, params, None, priority=_LOWEST_PRIORITY, **inputs)
