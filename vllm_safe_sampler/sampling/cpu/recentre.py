"""Moves the maximum of a huge or forced row to 0. `sampling.reference` is the specification."""

import numpy as np

from vllm_safe_sampler.sampling.cpu.row import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    INFINITY_BITS,
    Row,
    num_blocks,
    read_block,
)
from vllm_safe_sampler.sampling.cpu.simd import (
    LANES,
    free,
    inlined,
    malloc,
    native,
    pointer,
    store,
    where,
)
from vllm_safe_sampler.sampling.reference import MAX_SCALED_LOGIT


@inlined
def is_huge(top: np.float32, temperature: np.float32) -> bool:
    return bool(abs(top) > MAX_SCALED_LOGIT * temperature)


@native
def recentred_copy(row: Row, top: np.float32) -> Row:
    """In float32, and not yet scanned. The caller frees its `start`."""
    start = malloc(4 * LANES * num_blocks(row.size))
    for block in range(num_blocks(row.size)):
        logits = read_block(row, block)
        store(start + 4 * LANES * block, where(logits < top, logits - top, 0.0))
    return Row(start, row.size, FLOAT32, row.tail, row.maxima)


@native
def recentre(row: Row, top: np.float32) -> None:
    """In place. It leaves the row's scan out of date."""
    copy = recentred_copy(row, top)
    words, halves = pointer(row.start, np.uint32), pointer(row.start, np.uint16)
    for token in range(row.size):
        bits = np.int64(pointer(copy.start, np.uint32)[token])
        if row.format == FLOAT32:
            words[token] = bits
        elif row.format == BFLOAT16:
            halves[token] = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16  # Ties round to even.
        else:  # Only +inf is huge in float16, and it leaves only 0 and -inf.
            halves[token] = 0x8000 | INFINITY_BITS[FLOAT16] if bits else 0
    free(copy.start)
