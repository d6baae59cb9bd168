"""The guard's verdict and repair for one row. `sampling.reference` is the specification."""

from typing import Any

import numpy as np

from vllm_safe_sampler.contract.verdict import Verdict
from vllm_safe_sampler.sampling.cpu.row import (
    FLOAT32,
    INFINITY,
    INFINITY_BITS,
    LOWEST,
    Row,
    block_address,
    first_block,
    item_size,
    next_block,
    num_blocks,
    read_block,
    scan,
)
from vllm_safe_sampler.sampling.cpu.simd import (
    LANES,
    bitmask,
    count_bits,
    inlined,
    load,
    lowest_bit,
    native,
    pointer,
)

HEALTHY, DAMAGED = int(Verdict.HEALTHY), int(Verdict.DAMAGED)
EMPTY, DEAD = int(Verdict.EMPTY), int(Verdict.DEAD)


@native
def judge(
    row: Row, top: np.float32, verdict: int, from_model: bool, max_nans: int, flat_is_dead: int
) -> tuple[int, np.float32]:
    """Worsens the `verdict` of a scanned row and repairs it. Also returns its new maximum."""
    if top == INFINITY:
        if row.format == FLOAT32:
            nans, infinities = _ban_nans(row, np.int32, 31, max_nans)
        else:
            nans, infinities = _ban_nans(row, np.int16, 15, max_nans)
        if nans > max_nans or (from_model and infinities):
            verdict = DEAD
        elif nans:
            verdict = max(verdict, DAMAGED)
            top = scan(row)
    if top == -INFINITY:
        only_masks = not from_model and verdict in (HEALTHY, EMPTY)
        verdict = EMPTY if only_masks else DEAD
    if flat_is_dead and verdict < EMPTY and _is_flat(row, top, max_nans):
        verdict = DEAD
    if verdict >= EMPTY:
        for byte in range(row.size * item_size(row.format)):
            pointer(row.start, np.uint8)[byte] = 0
        top = scan(row)
    return verdict, top


@inlined
def _is_flat(row: Row, top: np.float32, few: int) -> bool:
    """The scan's maxima clear a healthy row, nearly always at its first block."""
    ties = 0
    block = first_block(row, LOWEST)
    while block >= 0:
        if pointer(row.maxima, np.float32)[block] < top:
            return False
        logits = read_block(row, block)
        tied = bitmask(logits == top)
        if tied != bitmask(logits >= LOWEST):
            return False
        ties += count_bits(tied)
        block = next_block(row, block, LOWEST)
    return ties > few


@inlined
def _ban_nans(row: Row, integer: Any, sign_bit: int, max_nans: int) -> tuple[int, int]:
    """Turns NaN into -inf, up to `max_nans` of them. Returns the numbers of NaN and of +inf."""
    magnitude, infinity = (1 << sign_bit) - 1, INFINITY_BITS[row.format]
    nans = infinities = 0
    for block in range(num_blocks(row.size)):
        bits = load(block_address(row, block), integer)
        infinities += count_bits(bitmask(bits == infinity))
        found = bitmask(bits & magnitude > infinity)
        nans += count_bits(found)
        while found and nans <= max_nans:
            pointer(row.start, integer)[block * LANES + lowest_bit(found)] = infinity | ~magnitude
            found &= found - 1
    return nans, infinities
