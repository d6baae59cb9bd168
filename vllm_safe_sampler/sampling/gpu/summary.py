"""The first launch of fused sampling: the one read of the logits, by many programs a row.

It bans NaNs and sums up each group of neighbouring tokens, so that the second launch can tell
which few groups are worth reading again.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl

from vllm_safe_sampler.sampling.gpu import constants as const
from vllm_safe_sampler.sampling.gpu.judge import ban_nans, is_huge
from vllm_safe_sampler.sampling.gpu.noise import gumbel_bound, noise_stream, token_hash


# A filter that comes into use, or a slice of a table, must not start a compilation while serving.
@triton.jit(
    do_not_specialize=[
        "slots_ptr",
        "positions_ptr",
        "temperature_ptr",
        "seeds_ptr",
        "top_k_ptr",
        "top_p_ptr",
        "min_p_ptr",
    ]
)
def summarize_kernel(
    logits_ptr,
    row_stride,
    id_stride,
    vocab_size,
    summaries_ptr,
    slots_ptr,
    positions_ptr,
    temperature_ptr,
    seeds_ptr,
    top_k_ptr,
    top_p_ptr,
    min_p_ptr,
    has_top_k,
    has_top_p,
    has_min_p,
    GROUPS: tl.constexpr,
    CHECKSUM: tl.constexpr = const.CHECKSUM,
):
    row, tile = tl.program_id(0).to(tl.int64), tl.program_id(1)
    slot = tl.load(slots_ptr + row)
    temperature = tl.load(temperature_ptr + slot)
    top_k = tl.minimum(tl.load(top_k_ptr + slot, has_top_k, other=vocab_size), vocab_size)
    top_p = tl.load(top_p_ptr + slot, has_top_p, other=1.0)
    seed, position = tl.load(seeds_ptr + slot), tl.load(positions_ptr + row)

    groups = tile * const.TILE + tl.arange(0, const.TILE)
    ids = group_ids(groups)
    logits, num_nans = ban_nans(logits_ptr + row * row_stride, id_stride, ids, ids < vocab_size)
    tops = tl.max(logits, 1)
    summary_ptr = row_summary(summaries_ptr, row, GROUPS)
    tl.store(field(summary_ptr, const.NANS, GROUPS) + tile, num_nans)
    tl.store(field(summary_ptr, const.TOPS, GROUPS) + groups, tops)

    stream = noise_stream(seed, position)
    if temperature > 0:
        bounds = tl.max(logits / temperature + gumbel_bound(token_hash(stream, ids)), 1)
        tl.store(field(summary_ptr, const.BOUNDS, GROUPS) + groups, bounds)
        if (top_p < 1) & (top_k == vocab_size):
            masses = tl.sum(weight(logits, tops[:, None], temperature), 1)
            tl.store(field(summary_ptr, const.MASS, GROUPS) + groups, masses)

    if tile == 0:
        tl.store(summary_ptr + const.TEMPERATURE, temperature)
        tl.store(summary_ptr + const.TOP_K, top_k)
        tl.store(summary_ptr + const.TOP_P, top_p)
        tl.store(summary_ptr + const.MIN_P, tl.load(min_p_ptr + slot, has_min_p, other=0.0))
        tl.store(summary_ptr + const.STREAM, stream.to(tl.float32, bitcast=True))


@triton.jit
def row_summary(summaries_ptr, row, GROUPS: tl.constexpr):
    return summaries_ptr + row * (const.HEADER_SIZE + const.NUM_FIELDS * GROUPS)


@triton.jit
def field(summary_ptr, FIELD: tl.constexpr, GROUPS: tl.constexpr):
    return summary_ptr + (const.HEADER_SIZE + FIELD * GROUPS)


@triton.jit
def load_field(summary_ptr, FIELD: tl.constexpr, groups, vocab_size, other, GROUPS: tl.constexpr):
    written = groups < tl.cdiv(vocab_size, const.TILE * const.GROUP) * const.TILE
    return tl.load(field(summary_ptr, FIELD, GROUPS) + groups, written, other)


@triton.jit
def group_ids(groups):
    return groups[:, None] * const.GROUP + tl.arange(0, const.GROUP)[None, :]


@triton.jit
def weight(logits, top, temperature):
    """Probability relative to that of `top`."""
    top = tl.maximum(top, const.LOWEST)  # Never inf - inf.
    return tl.exp(scale(logits, top, temperature) - scale(top, top, temperature))


@triton.jit
def scale(logits, top, temperature):
    """Divide by the temperature, after recentring if their maximum `top` is huge."""
    return (logits - tl.where(is_huge(top, temperature), top, 0.0)) / temperature
