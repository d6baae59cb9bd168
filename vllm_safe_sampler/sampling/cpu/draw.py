"""Draws one scanned row's token. `sampling.fused_reference` is the specification."""

from typing import Any

import numpy as np

from vllm_safe_sampler.sampling.cpu.filters import Cut, kept_by, min_p_floor, top_k_cut, weigh
from vllm_safe_sampler.sampling.cpu.row import (
    LOWEST,
    Row,
    first_maximum,
    first_block,
    next_block,
    read_block,
)
from vllm_safe_sampler.sampling.cpu.simd import (
    LANES,
    bitmask,
    convert,
    inlined,
    lane_ids,
    lowest_bit,
    multiply_add,
    native,
    view,
)

_MAX_NOISE = 33 * np.log(2)  # that of hash 0


@native
def draw(
    row: Row,
    top: np.float32,
    temperature: np.float32,
    seed: int,
    position: int,
    top_k: int,
    top_p: np.float32,
    min_p: np.float32,
) -> int:
    best = first_maximum(row, top)
    if not (temperature > 0 and np.isfinite(top / temperature)):
        return best

    kept = Cut(min_p_floor(top, temperature, min_p) if min_p > 0 else LOWEST, row.size)
    if 0 < top_k < row.size:
        by_rank = top_k_cut(row, top, top_k)
        if by_rank.logit >= kept.logit:
            kept = by_rank

    # The winner among any tokens that include the nucleus is the nucleus's winner if it lies
    # inside. If it does not, neither does anything ranked behind it: race again without them.
    stream = _noise_stream(seed, position)
    runners, kept_weight = kept, 0.0
    while True:
        winner, logit = _race(row, runners, temperature, stream, best, top)
        if winner == best or top_p >= 1:
            return winner
        runners = Cut(logit, winner - 1)
        # The blocks that hold the tokens ahead are often enough of the whole to settle it.
        weight_nearby, weight_ahead = weigh(row, top, temperature, kept, runners, logit)
        if weight_ahead < top_p * max(weight_nearby, kept_weight):
            return winner
        if not kept_weight:
            kept_weight, _ = weigh(row, top, temperature, kept, runners, LOWEST)
            if weight_ahead < top_p * kept_weight:
                return winner


@native
def _race(
    row: Row, runners: Cut, temperature: np.float32, stream: Any, best: int, top: np.float32
) -> tuple[int, np.float32]:
    """The token with the highest logit / temperature + noise, and its logit.

    The row's `best` token leads at the start. Logarithms are taken only for tokens whose hash
    might be small enough to overtake the leader.
    """
    winner, winner_logit = best, top
    lead = top / temperature + _noise(_hashes(stream, best // LANES)[best % LANES])
    slope, offset, floor = _hurdle(lead, temperature)
    block = first_block(row, max(floor, runners.logit))
    while block >= 0:
        logits, hashes = read_block(row, block), _hashes(stream, block)
        # A float's bits, read as an integer, are a linear underestimate of its logarithm.
        rough_log = convert(view(convert(hashes >> 16, np.float32), np.int32), np.float32)
        hopeful = bitmask(logits >= multiply_add(rough_log, slope, offset))
        if hopeful:
            hopeful &= bitmask(kept_by(runners, logits, block))
        while hopeful:
            lane = lowest_bit(hopeful)
            hopeful &= hopeful - 1
            token, score = block * LANES + lane, logits[lane] / temperature + _noise(hashes[lane])
            if score > lead or (score == lead and token < winner):
                winner, winner_logit, lead = token, logits[lane], score
                slope, offset, floor = _hurdle(lead, temperature)
        block = next_block(row, block, max(floor, runners.logit))
    return winner, winner_logit


@inlined
def _hurdle(lead: np.float32, temperature: np.float32) -> tuple[Any, Any, Any]:
    """To draw level, a logit needs `slope * rough_log + offset`, and `floor` with the best luck.

    That follows from noise <= -log(hash / 2**32), with a margin for float32 rounding.
    """
    target = lead - 0.001 - abs(lead) * 2.0**-20
    return (
        np.float32(temperature * (np.log(2) * 2.0**-23)),
        np.float32(temperature * (target - (127 + 16) * np.log(2))),
        np.float32(temperature * (target - _MAX_NOISE)),
    )


@inlined
def _absorb(state: Any, word: Any) -> Any:
    word = word * 0xCC9E2D51
    state = (word << 15 | word >> 17) * 0x1B873593 ^ state
    return (state << 13 | state >> 19) * 5 + 0xE6546B64


@inlined
def _noise_stream(seed: int, position: int) -> np.uint32:
    """MurmurHash3's state before the token id."""
    zero = lane_ids(np.uint32) * 0
    state = _absorb(_absorb(zero, zero + seed), zero + (seed >> 32))
    return _absorb(state, zero + position)[0]


@inlined
def _hashes(stream: Any, block: int) -> Any:
    """A block's hashes but for the last step, which leaves the upper 16 bits as they are."""
    state = _absorb(stream, lane_ids(np.uint32) + block * LANES) ^ 16
    state = (state ^ state >> 16) * 0x85EBCA6B
    return (state ^ state >> 13) * 0xC2B2AE35


@inlined
def _noise(unfinished_hash: np.uint32) -> np.float32:
    one = np.float32(1)
    uniform = np.float32(((unfinished_hash ^ unfinished_hash >> 16) + 0.5) * 2.0**-32)
    if uniform >= 0.25:
        return -np.log(-np.log(max(one - uniform, np.float32(2.0**-24))))
    series = np.float32(0)
    for power in range(8, 0, -1):
        series = uniform * (one / np.float32(power) + series)
    return -np.log(series)
