"""Loops in an answer, and where two answers to one prompt part ways."""

import math
from dataclasses import dataclass

from vllm_safe_sampler.doctor.results import Answer, Examination

_MIN_LOOP_TOKENS, _MIN_REPEATS, _MAX_LOOP_LENGTH = 24, 3, 256
# Rounding alone swaps two tokens whose probabilities are within this factor.
_NEAR_TIE = 1.5


@dataclass(frozen=True)
class Comparison:
    probe: str
    parts_at: int | None  # The output position; None if the answers are the same.
    token: str | None  # What each side wrote there; None if it had ended.
    reference_token: str | None
    near_tie: bool
    loops: bool
    reference_loops: bool


def loop_length(token_ids: list[int]) -> int | None:
    """The length of the cycle that the answer ends in, if it does."""
    for length in range(1, _MAX_LOOP_LENGTH + 1):
        span = max(_MIN_LOOP_TOKENS, _MIN_REPEATS * length)
        if span > len(token_ids):
            break
        if token_ids[length - span :] == token_ids[-span:-length]:
            return length
    return None


def compare(examined: Examination, reference: Examination) -> list[Comparison]:
    return list(map(_compare, examined.answers, reference.answers))


def _compare(answer: Answer, reference: Answer) -> Comparison:
    loops = bool(answer.loop_length), bool(reference.loop_length)
    if answer.token_ids == reference.token_ids:
        return Comparison(answer.probe, None, None, None, False, *loops)
    pairs = list(zip(answer.token_ids, reference.token_ids, strict=False))
    at = next((index for index, (a, b) in enumerate(pairs) if a != b), len(pairs))
    token, other = (
        side.pieces[at] if at < len(side.pieces) else None for side in (answer, reference)
    )
    near_tie = at < len(pairs) and all(
        _is_tie(side.logprobs[at], *pairs[at]) for side in (answer, reference)
    )
    return Comparison(answer.probe, at, token, other, near_tie, *loops)


def _is_tie(logprobs: dict[int, float], first: int, second: int) -> bool:
    gap = logprobs.get(first, -math.inf) - logprobs.get(second, -math.inf)
    return abs(gap) < math.log(_NEAR_TIE)
