"""One row of logits, read in blocks of `LANES` tokens.

`scan` is the only pass that must read the whole row. It notes each block's maximum, so that later
steps visit only the blocks that can matter to them.
"""

from typing import Any, NamedTuple

import numpy as np

from vllm_safe_sampler.sampling.cpu.simd import (
    LANES,
    bitmask,
    convert,
    greatest,
    inlined,
    lane_ids,
    least,
    load,
    lowest_bit,
    native,
    pointer,
    store,
    view,
    where,
)

# The format is a run-time value: a branch for each block costs nothing, and we compile only once.
BFLOAT16, FLOAT16, FLOAT32 = range(3)
INFINITY_BITS = (0x7F80, 0x7C00, 0x7F800000)
INFINITY = np.float32(np.inf)
LOWEST = np.finfo(np.float32).min


class Row(NamedTuple):
    """Addresses and sizes. All but `start` point into the calling thread's scratch memory."""

    start: int
    size: int
    format: int
    tail: int  # the incomplete last block, padded with -inf
    maxima: int  # one float32 for each block, then -inf for at least LANES more


@inlined
def num_blocks(size: int) -> int:
    return (size + LANES - 1) // LANES


@inlined
def item_size(format: int) -> int:
    return 4 if format == FLOAT32 else 2


@inlined
def block_address(row: Row, block: int) -> int:
    complete = (block + 1) * LANES <= row.size
    return row.start + block * LANES * item_size(row.format) if complete else row.tail


@inlined
def _as_float32(address: int, format: int) -> Any:
    if format == FLOAT32:
        return load(address, np.float32)
    bits = convert(load(address, np.int16), np.int32)
    if format == BFLOAT16:
        return view(bits << 16, np.float32)
    # Not every CPU converts float16. Moved into place, its bits are 2**112 times too small; going
    # up twice as far on the way makes its infinities overflow.
    return view(bits << 13 & 0x8FFFE000, np.float32) * 2.0**112 * 2.0**112 * 2.0**-112


@inlined
def read_block(row: Row, block: int) -> Any:
    return _as_float32(block_address(row, block), row.format)


@inlined
def first_block(row: Row, floor: np.float32) -> int:
    return next_block(row, np.int64(-1), floor)


@inlined
def next_block(row: Row, block: int, floor: np.float32) -> int:
    """The first block after `block` that reaches `floor`, or -1."""
    block += 1
    if pointer(row.maxima, np.float32)[block] >= floor:
        return block
    while block * LANES < row.size:
        reaching = bitmask(load(row.maxima + 4 * block, np.float32) >= floor)
        if reaching:
            return block + lowest_bit(reaching)
        block += LANES
    return -1


@inlined
def maxima_bytes(size: int) -> int:
    return 4 * (num_blocks(size) + 2 * LANES)


@native
def scan(row: Row) -> np.float32:
    """Fills `row.tail` and `row.maxima` and returns the row's maximum, or +inf if it holds NaN."""
    if row.format == FLOAT32:
        negative_nan = _note_maxima(row, np.int32, np.uint32, 4)
    else:
        negative_nan = _note_maxima(row, np.int16, np.uint16, 2)

    # Widening in place has to start from the end.
    blocks, top = num_blocks(row.size), -INFINITY
    for block in range(num_blocks(blocks) * LANES, -1, -LANES):
        maxima = _as_float32(row.maxima + block * item_size(row.format), row.format)
        maxima = where(lane_ids(np.int32) < blocks - block, maxima, -INFINITY)
        store(row.maxima + 4 * block, maxima)
        top = max(top, greatest(where(maxima < INFINITY, maxima, INFINITY)))
    return INFINITY if negative_nan else top


@inlined
def _note_maxima(row: Row, signed: Any, unsigned: Any, width: int) -> bool:
    """Notes them in the row's own format, by integer comparisons. True if it met a negative NaN.

    As signed integers, positive floats sort upwards, NaN last. As unsigned ones, negative floats
    sort downwards, NaN last.
    """
    minus_infinity = unsigned(INFINITY_BITS[row.format] | 1 << (8 * width - 1))
    complete = row.size // LANES
    most_negative = lane_ids(unsigned) * 0 + minus_infinity
    store(row.tail, most_negative)
    for lane in range(row.size % LANES):
        pointer(row.tail, signed)[lane] = pointer(row.start, signed)[complete * LANES + lane]

    for block in range(complete + 1):
        bits = load(row.start + block * LANES * width if block < complete else row.tail, unsigned)
        positive, negative = greatest(view(bits, signed)), signed(least(bits))
        pointer(row.maxima, signed)[block] = positive if positive >= 0 else negative
        most_negative = where(bits > most_negative, bits, most_negative)
    return greatest(most_negative) > minus_infinity


@native
def first_maximum(row: Row, top: np.float32) -> int:
    block = max(first_block(row, top), 0)
    token = block * LANES + lowest_bit(bitmask(read_block(row, block) == top))
    return min(token, row.size - 1)  # A valid id even if NaN hid the maximum.
