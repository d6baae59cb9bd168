"""Asks the ranks where a fault began, and which weights may have caused it."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

from vllm_safe_sampler.contract.messages import position_name
from vllm_safe_sampler.contract.status import KVCacheOrigin

FINDINGS_PER_RANK = 3
# Every request waits meanwhile, and a client with a bad prompt can cause faults at will.
SHARE_OF_TIME = 0.01
BURST_SECONDS = 1.0

# Calls a method of `SafeWorker` with these arguments, and returns each rank's answer.
AskRanks = Callable[..., list[Any]]


class RequestKV(NamedTuple):
    """Noted before vLLM frees the blocks. It reuses none until its next `schedule`."""

    block_ids: list[list[int]]  # For each KV cache group.
    num_tokens: int
    prompt_length: int


class Diagnosis:
    def __init__(self, ask_ranks: AskRanks) -> None:
        self._ask_ranks = ask_ranks
        self._seconds_left = BURST_SECONDS
        self._last_asked = time.monotonic()

    def notes(self, kv: RequestKV, lasts: bool) -> list[str]:
        """For a log line. A fault that lasts may come from weights that were written unseen."""
        now = time.monotonic()
        earned = (now - self._last_asked) * SHARE_OF_TIME
        self._seconds_left, self._last_asked = min(self._seconds_left + earned, BURST_SECONDS), now
        if self._seconds_left <= 0:
            return ["not examined, to save time"]
        # The first answer waits for the steps in flight, whose time is not ours.
        self._ask_ranks("safe_sampler_wait")
        start, notes = time.monotonic(), []
        if any(kv.block_ids):  # An encoder has no KV cache.
            origins = self._ask_ranks("safe_sampler_origin", kv.block_ids, kv.num_tokens)
            notes.append(describe_origin(origins, kv.prompt_length))
        for findings in self._ask_ranks("safe_sampler_findings", lasts):
            notes += (findings or [])[:FINDINGS_PER_RANK]
        self._seconds_left -= time.monotonic() - start
        return notes


def describe_origin(ranks: list[KVCacheOrigin], prompt_length: int) -> str:
    if spoiled := [rank for rank in ranks if rank.depth is not None]:
        first = min(spoiled, key=lambda rank: (rank.depth, rank.position))
        same = (r for r in spoiled if (r.depth, r.position) == (first.depth, first.position))
        return (
            f"its KV cache is first not finite in {first.layer} at "
            f"{position_name(first.position, prompt_length)}, "
            f"on {' and '.join(rank.device for rank in same)}"
        )
    if not any(rank.num_unread for rank in ranks):
        return "all of its KV cache is finite, so the fault came later"
    if any(rank.num_read for rank in ranks):
        return "its KV cache is finite in the layers that can be read, which are not all"
    return "its KV cache cannot be read"
