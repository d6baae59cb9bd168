"""`sample` on a GPU. Once the kernel has passed its self-check, the host never waits."""

import logging
from functools import cache
from types import ModuleType

import torch

from vllm_safe_sampler.contract.verdict import Verdict
from vllm_safe_sampler.sampling import kernels, plain_torch
from vllm_safe_sampler.sampling.rows import RowParams, padded_copy

logger = logging.getLogger(__name__)


def sample_on_gpu(
    logits: torch.Tensor, params: RowParams, in_range: list[torch.Tensor]
) -> tuple[torch.Tensor, torch.Tensor]:
    """A row that is false in any of `in_range` has no valid parameters, and is at best EMPTY."""
    num_rows, vocab_size = logits.shape
    if not num_rows:
        return logits.new_empty(0, dtype=torch.int64), logits.new_empty(0, dtype=torch.int32)
    backend = checked_backend(logits.device, logits.dtype, vocab_size)
    # The kernel repairs in place, and asking whether any row needs it would wait.
    tokens, verdicts = backend.fused_sample(padded_copy(logits), _moved(params, logits.device))
    for valid in in_range:
        unusable = verdicts.clamp(min=Verdict.EMPTY.value)
        verdicts = verdicts.where(valid.to(logits.device, non_blocking=True), unusable)
    return tokens, verdicts


@cache
def checked_backend(device: torch.device, dtype: torch.dtype, vocab_size: int) -> ModuleType:
    backend = kernels.backend(is_cpu=False)
    if backend is plain_torch:
        return backend

    from vllm_safe_sampler.sampling.self_check import fused_agrees  # It needs Triton.

    if fused_agrees(device, dtype, vocab_size):
        return backend
    logger.warning("safe sampler: no fused kernel for these logits; using slower plain torch")
    return plain_torch


def _moved(params: RowParams, device: torch.device) -> RowParams:
    """Sends the host's tables in one copy, at each call: a kept one could race another stream."""
    tables = {name: table for name, table in params._asdict().items() if table is not None}
    moved = {name: table.to(device) for name, table in tables.items() if not table.is_cpu}
    # The widest first, so that each starts at a multiple of its own width.
    names = sorted(tables.keys() - moved.keys(), key=lambda name: -tables[name].itemsize)
    packed = torch.cat([tables[name].view(torch.uint8) for name in names])
    if device.type == "cuda":  # A copy from memory that is not pinned may wait.
        packed = packed.pin_memory()
    parts = packed.to(device, non_blocking=True).split([tables[name].nbytes for name in names])
    for name, part in zip(names, parts, strict=True):
        moved[name] = part.view(tables[name].dtype)
    return RowParams(**moved)
