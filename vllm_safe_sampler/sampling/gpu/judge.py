"""The guard: one launch, one program a row.

Programs share nothing, so there is no workspace and no race between them. Splitting a row
would take a second launch, and small batches wait for the host's launches, not for the GPU.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs, disable-error-code=annotation-unchecked

import torch
import triton
import triton.language as tl

from vllm_safe_sampler.contract.verdict import max_repairable_nans
from vllm_safe_sampler.sampling.gpu import constants as const

WARPS = 16  # The most that fit in a program on every vendor's GPUs.


def guard(logits: torch.Tensor, flat_is_dead: bool = False) -> torch.Tensor:
    """Judge the model's own logits and repair them in place. Returns int32 verdicts."""
    num_rows, vocab_size = logits.shape
    verdicts = logits.new_empty(num_rows, dtype=torch.int32)
    with torch.cuda.device_of(logits):
        _guard_kernel[(num_rows,)](
            logits,
            *logits.stride(),
            vocab_size,
            max_repairable_nans(vocab_size),
            verdicts,
            flat_is_dead,
            num_warps=WARPS,
        )
    return verdicts


def recheck(
    logits: torch.Tensor, verdicts: torch.Tensor, masked: torch.Tensor, keep_finite: bool = False
) -> None:
    """Judge the `masked` rows again after masks and processors, updating both in place."""
    num_rows, vocab_size = logits.shape
    with torch.cuda.device_of(logits):
        _recheck_kernel[(num_rows,)](
            logits,
            *logits.stride(),
            vocab_size,
            max_repairable_nans(vocab_size),
            verdicts,
            verdicts.stride(0),
            masked,
            masked.stride(0),
            keep_finite,
            num_warps=WARPS,
        )


@triton.jit(do_not_specialize=["max_nans"])
def _guard_kernel(
    logits_ptr,
    row_stride,
    id_stride,
    vocab_size,
    max_nans,
    verdicts_ptr,
    flat_is_dead,
    CHECKSUM: tl.constexpr = const.CHECKSUM,
):
    row = tl.program_id(0).to(tl.int64)
    row_ptr = logits_ptr + row * row_stride
    num_nans, top, may_be_flat = _scan(row_ptr, id_stride, vocab_size)
    verdict = model_verdict(
        row_ptr, id_stride, vocab_size, num_nans, max_nans, top, flat_is_dead & may_be_flat
    )
    if verdict == const.DEAD:
        zero_row(row_ptr, id_stride, vocab_size)
    tl.store(verdicts_ptr + row, verdict)


# Callers pass slices, and a new alignment must not start a compilation while serving.
@triton.jit(
    do_not_specialize=["max_nans", "verdicts_ptr", "verdicts_stride", "masked_ptr", "masked_stride"]
)
def _recheck_kernel(
    logits_ptr,
    row_stride,
    id_stride,
    vocab_size,
    max_nans,
    verdicts_ptr,
    verdicts_stride,
    masked_ptr,
    masked_stride,
    keep_finite,
    CHECKSUM: tl.constexpr = const.CHECKSUM,
):
    row = tl.program_id(0).to(tl.int64)
    if tl.load(masked_ptr + row * masked_stride):
        row_ptr = logits_ptr + row * row_stride
        verdict = tl.load(verdicts_ptr + row * verdicts_stride)
        num_nans, top, _ = _scan(row_ptr, id_stride, vocab_size)
        verdict = tl.maximum(verdict, _nan_verdict(num_nans, max_nans))
        if top == -const.INF:
            model_is_fine = (verdict == const.HEALTHY) | (verdict == const.EMPTY)
            verdict = tl.where(model_is_fine, const.EMPTY, const.DEAD)
        if verdict >= const.EMPTY:
            zero_row(row_ptr, id_stride, vocab_size)
        elif tl.where(keep_finite, top == const.INF, is_huge(top, 1.0)):
            _recentre_row(row_ptr, id_stride, vocab_size, top)
        tl.debug_barrier()  # Every warp has read the old verdict.
        tl.store(verdicts_ptr + row * verdicts_stride, verdict)


@triton.jit
def _scan(row_ptr, id_stride, vocab_size):
    """Ban the row's NaNs. Returns their number, the largest other logit, and if it may be flat."""
    # 64 KiB in flight keeps a lone program's loads busy. Each column stays in one thread.
    DEPTH: tl.constexpr = 128 // row_ptr.dtype.element_ty.primitive_bitwidth
    tile = tl.arange(0, DEPTH)[:, None] * const.BLOCK + tl.arange(0, const.BLOCK)[None, :]
    sums = tl.zeros([const.BLOCK], tl.float32)
    tops = tl.full([const.BLOCK], -const.INF, tl.float32)
    for start in range(0, vocab_size, DEPTH * const.BLOCK):
        logits = load_logits(row_ptr, id_stride, start + tile, start + tile < vocab_size)
        sums += tl.sum(logits, 0)
        tops = tl.maximum(tops, tl.max(logits, 0))
    total = tl.sum(sums)
    num_nans, top = 0, tl.max(tops)
    may_be_flat = (total != total) | all_tie(tops, top)

    # Any NaN spoils the sum, and leaves the maximum undefined. So do opposite infinities,
    # which cost a second look and no more.
    if total != total:
        top = -const.INF
        for start in range(0, vocab_size, const.BLOCK):
            ids = start + tl.arange(0, const.BLOCK)
            banned, found = ban_nans(row_ptr, id_stride, ids, ids < vocab_size)
            num_nans += found
            top = tl.maximum(top, tl.max(banned))
    return num_nans, top, may_be_flat


@triton.jit
def load_logits(row_ptr, id_stride, ids, mask):
    return tl.load(row_ptr + ids.to(tl.int64) * id_stride, mask, other=-const.INF).to(tl.float32)


@triton.jit
def ban_nans(row_ptr, id_stride, ids, mask):
    """Replace NaN by -inf in memory. Returns the logits after that, and how many it replaced."""
    logits = load_logits(row_ptr, id_stride, ids, mask)
    total = tl.sum(logits)
    num_nans = 0
    if total != total:
        is_nan = logits != logits
        num_nans = tl.sum(is_nan.to(tl.int32))
        logits = tl.where(is_nan, -const.INF, logits)
        # Whole vectors: a store for each NaN alone would take twice the registers.
        tl.store(row_ptr + ids.to(tl.int64) * id_stride, logits, mask)
    return logits, num_nans


@triton.jit
def zero_row(row_ptr, id_stride, vocab_size):
    tl.debug_barrier()  # Another warp's -inf must not land on top of these zeros.
    for start in range(0, vocab_size, const.BLOCK):
        ids = start + tl.arange(0, const.BLOCK)
        tl.store(row_ptr + ids.to(tl.int64) * id_stride, 0.0, ids < vocab_size)


@triton.jit
def _recentre_row(row_ptr, id_stride, vocab_size, top):
    tl.debug_barrier()  # Every warp has read the row and banned its NaNs.
    for start in range(0, vocab_size, const.BLOCK):
        ids = start + tl.arange(0, const.BLOCK)
        logits = load_logits(row_ptr, id_stride, ids, ids < vocab_size)
        recentred = tl.where(logits == top, 0.0, logits - top)
        tl.store(row_ptr + ids.to(tl.int64) * id_stride, recentred, ids < vocab_size)


@triton.jit
def is_huge(top, temperature):
    return tl.abs(top) > temperature * const.MAX_SCALED_LOGIT


@triton.jit
def model_verdict(row_ptr, id_stride, vocab_size, num_nans, max_nans, top, may_be_flat):
    """A row `may_be_flat` if the maxima of its parts all tie. No other row is read again."""
    verdict = tl.where(tl.abs(top) == const.INF, const.DEAD, _nan_verdict(num_nans, max_nans))
    if may_be_flat & (verdict != const.DEAD):
        is_flat = _is_flat(row_ptr, id_stride, vocab_size, top, max_nans)
        verdict = tl.where(is_flat, const.DEAD, verdict)
    return verdict


@triton.jit
def _is_flat(row_ptr, id_stride, vocab_size, top, few):
    """NaN counts as -inf here, so another warp's ban need not have landed."""
    start, ties, tied = tl.cast(0, tl.int32), tl.cast(0, tl.int32), tl.cast(True, tl.int1)
    while tied & (start < vocab_size):
        ids = start + tl.arange(0, const.BLOCK)
        logits = load_logits(row_ptr, id_stride, ids, ids < vocab_size)
        tied = all_tie(logits, top)
        ties += tl.sum((logits == top).to(tl.int32))
        start += const.BLOCK
    return tied & (ties > few)


@triton.jit
def all_tie(logits, top):
    """Whether none of them lies between -inf and `top`."""
    return tl.max(tl.where(logits < top, logits, -const.INF)) == -const.INF


@triton.jit
def _nan_verdict(num_nans, max_nans):
    return tl.where(
        num_nans > max_nans, const.DEAD, tl.where(num_nans > 0, const.DAMAGED, const.HEALTHY)
    )
