"""From logits to token and verdict in two launches: summarize the rows, then choose from each."""

# mypy: allow-untyped-defs, allow-incomplete-defs

import torch
import triton
import triton.language as tl

from vllm_safe_sampler.contract.verdict import max_repairable_nans
from vllm_safe_sampler.sampling.gpu import constants as const
from vllm_safe_sampler.sampling.gpu.draw import draw
from vllm_safe_sampler.sampling.gpu.judge import (
    WARPS,
    all_tie,
    load_logits,
    model_verdict,
    zero_row,
)
from vllm_safe_sampler.sampling.gpu.summary import field, load_field, row_summary, summarize_kernel
from vllm_safe_sampler.sampling.rows import RowParams

MAX_VOCAB_SIZE = 2**20  # One program holds a row's summary in its registers.


def fused_sample(
    logits: torch.Tensor,
    params: RowParams,
    verdicts: torch.Tensor | None = None,
    flat_is_dead: bool = False,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns int64 tokens and int32 verdicts, as `fused_reference.fused_sample` does.

    A row found dead gets token 0.
    """
    num_rows, vocab_size = logits.shape
    if not 0 < vocab_size <= MAX_VOCAB_SIZE:
        raise ValueError(f"Rows must have 1 to {MAX_VOCAB_SIZE:,} logits, not {vocab_size:,}.")
    num_tiles = -(-vocab_size // (const.TILE.value * const.GROUP.value))
    padded_groups = const.TILE.value << (num_tiles - 1).bit_length()
    summary_size = const.HEADER_SIZE.value + const.NUM_FIELDS.value * padded_groups
    summaries = logits.new_empty(num_rows, summary_size, dtype=torch.float32)
    tokens = logits.new_empty(num_rows, dtype=torch.int64)
    judging = verdicts is None
    if verdicts is None:
        verdicts = logits.new_empty(num_rows, dtype=torch.int32)

    # vLLM rounds logit / temperature before it adds to it. A fused multiply-add would not.
    shared = (logits, *logits.stride(), vocab_size, summaries)
    with torch.cuda.device_of(logits):
        summarize_kernel[(num_rows, num_tiles)](
            *shared,
            params.slots,
            params.positions,
            params.temperature,
            params.seeds,
            # Unread tensors of the same type stand in for None, so one compilation serves all.
            verdicts if params.top_k is None else params.top_k,
            summaries if params.top_p is None else params.top_p,
            summaries if params.min_p is None else params.min_p,
            params.top_k is not None,
            params.top_p is not None,
            params.min_p is not None,
            padded_groups,
            num_warps=8,
            enable_fp_fusion=False,
        )
        _choose_kernel[(num_rows,)](
            *shared,
            tokens,
            verdicts,
            judging,
            flat_is_dead,
            max_repairable_nans(vocab_size),
            padded_groups,
            num_warps=WARPS,
            enable_fp_fusion=False,
        )
    return tokens, verdicts


@triton.jit(do_not_specialize=["verdicts_ptr"])
def _choose_kernel(
    logits_ptr,
    row_stride,
    id_stride,
    vocab_size,
    summaries_ptr,
    tokens_ptr,
    verdicts_ptr,
    judging,
    flat_is_dead,
    max_nans,
    GROUPS: tl.constexpr,
    CHECKSUM: tl.constexpr = const.CHECKSUM,
):
    row = tl.program_id(0).to(tl.int64)
    row_ptr = logits_ptr + row * row_stride
    summary_ptr = row_summary(summaries_ptr, row, GROUPS)
    temperature = tl.load(summary_ptr + const.TEMPERATURE)
    groups, tiles = tl.arange(0, GROUPS), tl.arange(0, GROUPS // const.TILE)
    tops = load_field(summary_ptr, const.TOPS, groups, vocab_size, -const.INF, GROUPS)
    nans_ptr = field(summary_ptr, const.NANS, GROUPS)
    nans = tl.load(nans_ptr + tiles, tiles * const.TILE * const.GROUP < vocab_size, 0)
    top = tl.max(tops)
    may_be_flat = judging & flat_is_dead & all_tie(tops, top)
    verdict = model_verdict(
        row_ptr, id_stride, vocab_size, tl.sum(nans), max_nans, top, may_be_flat
    )
    tl.store(verdicts_ptr + row, verdict, judging)

    token = tl.cast(0, tl.int32)
    if judging & (verdict == const.DEAD):
        zero_row(row_ptr, id_stride, vocab_size)
    elif (temperature > 0) & (tl.abs(top) < const.INF):
        token = draw(row_ptr, id_stride, vocab_size, summary_ptr, temperature, top, GROUPS)
    else:  # Greedy, or an infinite maximum, which no noise can move.
        ids = tl.argmax(tops, 0) * const.GROUP + tl.arange(0, const.GROUP)
        logits = load_logits(row_ptr, id_stride, ids, ids < vocab_size)
        token = tl.min(tl.where(logits == top, ids, vocab_size - 1))
    tl.store(tokens_ptr + row, token)
