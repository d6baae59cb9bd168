"""Draws one scanned row's token. `sampling.fused_reference` is the specification."""

import numpy as np

from vllm_safe_sampler.sampling.cpu.filters import Cut, keeps, min_p_floor, top_k_cut, weigh
from vllm_safe_sampler.sampling.cpu.noise import MAX_NOISE, Stream, block_hashes, gumbel
from vllm_safe_sampler.sampling.cpu.row import (
    LOWEST,
    Row,
    first_block,
    first_maximum,
    next_block,
    read_block,
)
from vllm_safe_sampler.sampling.cpu.simd import (
    LANES,
    bitmask,
    convert,
    inlined,
    least,
    lowest_bit,
    multiply_add,
    native,
    pointer,
    view,
    where,
)

_SLOPE = np.float32(np.log(2) * 2.0**-23)


@native
def draw(
    row: Row,
    top: np.float32,
    temperature: np.float32,
    stream: Stream,
    top_k: int,
    top_p: np.float32,
    min_p: np.float32,
) -> int:
    """The row must have been recentred if it is huge at this temperature."""
    best = first_maximum(row, top)
    if not (temperature > 0 and np.isfinite(top)):
        return best

    kept = Cut(min_p_floor(top, temperature, min_p) if min_p > 0 else LOWEST, row.size - 1)
    if 0 < top_k < row.size:
        by_rank = top_k_cut(row, top, top_k)
        if by_rank.logit >= kept.logit:
            kept = by_rank

    # The winner among any tokens that include the nucleus is the nucleus's winner if it lies
    # inside. If it does not, neither does anything ranked behind it: race again without them.
    runners, kept_weight = kept, 0.0
    while True:
        winner, logit = _race(row, runners, temperature, stream, best, top)
        if winner == best or top_p >= 1:
            return winner
        runners = Cut(logit, winner - 1)
        # The blocks that hold the tokens ahead are often enough of the whole to settle it.
        weight_nearby, weight_ahead = weigh(row, top, temperature, kept, runners, logit)
        if weight_ahead < top_p * np.float32(max(weight_nearby, kept_weight)):
            return winner
        if not kept_weight:
            kept_weight, _ = weigh(row, top, temperature, kept, runners, LOWEST)
            if weight_ahead < top_p * np.float32(kept_weight):
                return winner


@native
def _race(
    row: Row, runners: Cut, temperature: np.float32, stream: Stream, best: int, top: np.float32
) -> tuple[int, np.float32]:
    """The token with the highest logit / temperature + noise, and its logit.

    The row's `best` token leads at the start. Logarithms are taken only for tokens whose hash
    might be small enough to overtake the leader.
    """
    winner, winner_logit = best, top
    lead = top / temperature + gumbel(block_hashes(stream, best // LANES)[best % LANES])
    offset, floor = _hurdle(lead, temperature)
    block = first_block(row, max(floor, runners.logit))
    while block >= 0:
        # First the block's best logit with its best luck, which seldom calls for a closer look.
        luckiest = np.float32(np.float32(least(block_hashes(stream, block)) >> 16).view(np.int32))
        if pointer(row.maxima, np.float32)[block] >= (luckiest * _SLOPE + offset) * temperature:
            logits, hashes = read_block(row, block), block_hashes(stream, block)
            luck = convert(view(convert(hashes >> 16, np.float32), np.int32), np.float32)
            hurdles = multiply_add(luck, _SLOPE, offset) * temperature
            hopeful = bitmask(logits >= where(hurdles > runners.logit, hurdles, runners.logit))
            while hopeful:
                lane = lowest_bit(hopeful)
                hopeful &= hopeful - 1
                token, logit = block * LANES + lane, logits[lane]
                if not keeps(runners, logit, token):
                    continue
                score = logit / temperature + gumbel(hashes[lane])
                if score > lead or (score == lead and token < winner):
                    winner, winner_logit, lead = token, logit, score
                    offset, floor = _hurdle(lead, temperature)
        block = next_block(row, block, max(floor, runners.logit))
    return winner, winner_logit


@inlined
def _hurdle(lead: np.float32, temperature: np.float32) -> tuple[np.float32, np.float32]:
    """What a logit needs to draw level: (luck * _SLOPE + offset) * temperature, or at best `floor`.

    The noise is at most -log(hash / 2**32). `luck` is the upper half of the hash as a float, whose
    bits, read as an integer, are a linear underestimate of its logarithm.
    """
    target = lead - 0.001 - abs(lead) * 2.0**-20  # with a margin for float32 rounding
    offset, floor = target - (127 + 16) * np.log(2), (target - MAX_NOISE) * temperature
    return np.float32(offset), np.float32(floor)
