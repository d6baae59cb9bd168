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
def keeps(cut: Cut, logit: np.float32, token: int) -> bool:
    return bool(logit > cut.logit or (logit == cut.logit and token <= cut.last))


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
    """Brackets the k-th largest logit, then looks for it among the few in the bracket."""
    blocks = num_blocks(row.size)
    if k < blocks:
        # The k-th largest block maximum is a floor, and fewer than k blocks rise above it.
        low, _, _ = _bracket(_padded_list(row.maxima, blocks), top, k, np.int64(0))
        high, num_above, capacity = top, 0, k * LANES
    else:
        capacity = 2 * blocks
        low, high, num_above = _bracket(row, top, k, capacity)

    # `ties` ends as the number of tokens equal to the k-th that are among the top k.
    logit, ties = low, k - num_above
    if low < high:
        inside = malloc(4 * (capacity + LANES))
        count = _gather(row, low, high, inside)
        if count >= ties:
            logit, _, count = _bracket(_padded_list(inside, count), high, ties, np.int64(0))
        ties -= count
        free(inside)

    block = first_block(row, logit)
    while block >= 0:
        tied = bitmask(read_block(row, block) == logit)
        if count_bits(tied) >= ties:
            for _ in range(ties - 1):
                tied &= tied - 1
            return Cut(logit, block * LANES + lowest_bit(tied))
        ties -= count_bits(tied)
        block = next_block(row, block, logit)
    return Cut(logit, row.size - 1)


@inlined
def _padded_list(address: int, size: int) -> Row:
    """Floats that are followed by -inf up to a whole block."""
    return Row(address, num_blocks(size) * LANES, FLOAT32, address, address)


@inlined
def _gather(row: Row, low: np.float32, high: np.float32, address: int) -> int:
    """Lists the logits in (low, high] and returns their number."""
    gathered, count = pointer(address, np.float32), 0
    floor = np.nextafter(low, INFINITY)
    block = first_block(row, floor)
    while block >= 0:
        logits = read_block(row, block)
        inside = bitmask(where(logits <= high, logits, -INFINITY) > low)
        while inside:
            gathered[count] = logits[lowest_bit(inside)]
            inside &= inside - 1
            count += 1
        block = next_block(row, block, floor)
    for lane in range(LANES):
        gathered[count + lane] = -INFINITY
    return count


@native
def _bracket(row: Row, top: np.float32, k: int, capacity: int) -> tuple[Any, Any, int]:
    """Bounds on the k-th largest logit, and how many lie above them. LOWEST if too few are finite.

    Bisects until the bounds meet or hold at most `capacity` logits. They snap to values in the
    row, so that ties make it shorter.
    """
    pivot, low, high = LOWEST, LOWEST, top
    num_from_low, num_above = row.size, 0
    while low < high and num_from_low - num_above > capacity:
        count, least_reaching, greatest_short = 0, INFINITY, -INFINITY
        for block in range(num_blocks(row.size)):
            logits = read_block(row, block)
            short = logits < pivot
            count += LANES - count_bits(bitmask(short))
            least_reaching = min(least_reaching, least(where(logits >= pivot, logits, INFINITY)))
            greatest_short = max(greatest_short, greatest(where(short, logits, -INFINITY)))
        if count >= k:
            low, num_from_low = least_reaching, count
        elif pivot == LOWEST:
            high = LOWEST
        else:
            high, num_above = greatest_short, count
        pivot = np.float32((np.float64(low) + high) / 2)
        if pivot <= low:
            pivot = high
    return low, high, num_above


@native
def weigh(
    row: Row, top: np.float32, temperature: np.float32, kept: Cut, ahead: Cut, reach: np.float32
) -> tuple[float, float]:
    """The softmax weight within each cut, where `top` weighs 1.

    Blocks that fall short of `reach` are left out.
    """
    scaled_top = top / temperature
    reach = max(reach, kept.logit, np.float32(top - _WEIGHTLESS * temperature))
    # Comparing with one float for each block leaves out only the ties in the block of `last`.
    kept_weight = _weigh_last_ties(row, kept, temperature, scaled_top)
    ahead_weight = _weigh_last_ties(row, ahead, temperature, scaled_top)
    above_kept = np.nextafter(kept.logit, INFINITY)
    above_ahead = np.nextafter(ahead.logit, INFINITY)
    block = first_block(row, reach)
    while block >= 0:
        kept_floor = kept.logit if block < kept.last // LANES else above_kept
        ahead_floor = ahead.logit if block < ahead.last // LANES else above_ahead
        logits = read_block(row, block)
        weights = _exp(logits / temperature - scaled_top)
        kept_weight += total(where(logits >= kept_floor, weights, 0.0))
        ahead_weight += total(where(logits >= ahead_floor, weights, 0.0))
        block = next_block(row, block, reach)
    return kept_weight, ahead_weight


@native
def _weigh_last_ties(row: Row, cut: Cut, temperature: np.float32, scaled_top: np.float32) -> float:
    if cut.last < 0:
        return 0.0
    tied = bitmask(read_block(row, cut.last // LANES) == cut.logit)
    count = count_bits(tied << (LANES - 1 - cut.last % LANES))
    return count * np.exp(np.float64(cut.logit / temperature - scaled_top))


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
