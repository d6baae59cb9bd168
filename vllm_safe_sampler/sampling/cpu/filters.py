"""Min-p, top-k and top-p for one scanned row, with no sort and no write to the row.

Tokens rank by logit, then lowest id first. Every filter keeps a prefix of that ranking: a `Cut`.
"""

from typing import Any, NamedTuple

import numpy as np

from vllm_safe_sampler.sampling.cpu.row import (
    FLOAT32,
    INFINITY,
    LOWEST,
    Row,
    first_block,
    next_block,
    num_blocks,
    read_block,
)
from vllm_safe_sampler.sampling.cpu.simd import (
    LANES,
    bitmask,
    count_bits,
    free,
    greatest,
    inlined,
    lane_ids,
    least,
    lowest_bit,
    malloc,
    multiply_add,
    native,
    pointer,
    total,
    view,
    where,
)

# A million tokens this many nats below the maximum weigh less than float32 can tell.
_WEIGHTLESS = 32.0


class Cut(NamedTuple):
    """Keeps the logits above `logit`, and those equal to it up to token `last`."""

    logit: np.float32
    last: int


@inlined
def kept_by(cut: Cut, logits: Any, block: int) -> Any:
    ties_end = min(max(cut.last - block * LANES, -1), LANES)
    return (logits > cut.logit) | ((logits == cut.logit) & (lane_ids(np.int32) <= ties_end))


@native
def min_p_floor(top: np.float32, temperature: np.float32, min_p: np.float32) -> np.float32:
    """The lowest logit that min-p keeps. vLLM compares after dividing, so we round as it does."""
    scaled_floor = top / temperature + np.log(min_p)
    floor = max(scaled_floor * temperature, LOWEST)
    below = np.nextafter(floor, LOWEST)
    if below / temperature >= scaled_floor:
        floor = below
    elif floor / temperature < scaled_floor:
        floor = np.nextafter(floor, INFINITY)
    return min(floor, top)


@native
def top_k_cut(row: Row, top: np.float32, k: int) -> Cut:
    blocks = num_blocks(row.size)
    if 2 * k > blocks:
        logit, ties = _kth_largest(row, top, k)
    else:
        # The k-th largest block maximum is a floor, and fewer than k blocks rise above it.
        logit, _ = _kth_largest(_padded_list(row.maxima, blocks), top, k)
        above = malloc(4 * LANES * k)
        count = _gather_above(row, logit, above)
        ties = k - count
        if count >= k:
            logit, ties = _kth_largest(_padded_list(above, count), top, k)
        free(above)

    block = first_block(row, logit)
    while block >= 0:
        tied = bitmask(read_block(row, block) == logit)
        if count_bits(tied) >= ties:
            for _ in range(ties - 1):
                tied &= tied - 1
            return Cut(logit, block * LANES + lowest_bit(tied))
        ties -= count_bits(tied)
        block = next_block(row, block, logit)
    return Cut(logit, row.size)


@inlined
def _padded_list(address: int, size: int) -> Row:
    """Floats that are followed by -inf up to a whole block."""
    return Row(address, num_blocks(size) * LANES, np.int64(FLOAT32), address, address)


@inlined
def _gather_above(row: Row, floor: np.float32, address: int) -> int:
    gathered, reach = pointer(address, np.float32), np.nextafter(floor, INFINITY)
    count = 0
    block = first_block(row, reach)
    while block >= 0:
        logits = read_block(row, block)
        above = bitmask(logits > floor)
        while above:
            gathered[count] = logits[lowest_bit(above)]
            above &= above - 1
            count += 1
        block = next_block(row, block, reach)
    for lane in range(LANES):
        gathered[count + lane] = -INFINITY
    return count


@native
def _kth_largest(row: Row, top: np.float32, k: int) -> tuple[np.float32, int]:
    """The value, or the lowest finite one, and how many tokens with that value are in the top k.

    A bisection whose bounds snap to values in the row, so that ties make it shorter.
    """
    low, high, num_above = LOWEST, top, 0
    pivot = LOWEST
    while True:
        count, least_reaching, greatest_short = 0, INFINITY, -INFINITY
        for block in range(num_blocks(row.size)):
            logits = read_block(row, block)
            reaching = logits >= pivot
            count += count_bits(bitmask(reaching))
            least_reaching = min(least_reaching, least(where(reaching, logits, INFINITY)))
            greatest_short = max(greatest_short, greatest(where(logits < pivot, logits, -INFINITY)))
        if count == k or (count < k and pivot == LOWEST):
            return (least_reaching if count == k else LOWEST), k
        if count > k:
            low = least_reaching
        else:
            high, num_above = greatest_short, count
        if low >= high:
            return low, k - num_above
        pivot = np.float32((np.float64(low) + high) / 2)
        if pivot <= low:
            pivot = high


@native
def weigh(
    row: Row, top: np.float32, temperature: np.float32, kept: Cut, ahead: Cut, reach: np.float32
) -> tuple[float, float]:
    """The softmax weight within each cut, over the blocks that reach `reach`. `top` weighs 1."""
    scaled_top = top / temperature
    reach = max(reach, kept.logit, np.float32(top - _WEIGHTLESS * temperature))
    kept_weight = ahead_weight = 0.0
    block = first_block(row, reach)
    while block >= 0:
        logits = read_block(row, block)
        weights = _exp(logits / temperature - scaled_top)
        kept_weight += total(where(kept_by(kept, logits, block), weights, 0.0))
        ahead_weight += total(where(kept_by(ahead, logits, block), weights, 0.0))
        block = next_block(row, block, reach)
    return kept_weight, ahead_weight


@inlined
def _exp(x: Any) -> Any:
    """For x <= 0, as 2**whole * 2**fraction. Good to 2e-7 where it is large enough to count."""
    power = where(x > -80.0, x, -80.0) * np.log2(np.e)
    # Adding 1.5 * 2**23 rounds to a whole number, which the low bits then hold.
    rounded = power + 1.5 * 2.0**23
    fraction = power - (rounded - 1.5 * 2.0**23)
    # A least-squares fit of 2**fraction on [-0.5, 0.5].
    series = multiply_add(fraction, 0.00132186725, 0.00967169794)
    for coefficient in (0.0555089295, 0.24022238, 0.693146856, 1.0):
        series = multiply_add(series, fraction, coefficient)
    return view(view(series, np.int32) + (view(rounded, np.int32) << 23), np.float32)
