"""Picks the kernels for a tensor's device: numba's for the CPU, Triton's for any other."""

from functools import cache
from importlib import import_module
from types import ModuleType

import torch

from vllm_safe_sampler.sampling.rows import RowParams


def guard(logits: torch.Tensor) -> torch.Tensor:
    """Judge the model's own logits and repair them in place. Returns int32 verdicts."""
    return backend(logits.is_cpu).guard(logits)


def recheck(logits: torch.Tensor, verdicts: torch.Tensor, masked: torch.Tensor) -> None:
    """Judge the `masked` rows again after masks and processors, updating both in place."""
    backend(logits.is_cpu).recheck(logits, verdicts, masked)


def fused_sample(
    logits: torch.Tensor, params: RowParams, verdicts: torch.Tensor | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns int64 tokens and int32 verdicts. Guards the logits too, unless given `verdicts`."""
    return backend(logits.is_cpu).fused_sample(logits, params, verdicts)


@cache
def backend(is_cpu: bool) -> ModuleType:
    """Imported on first use, so that neither numba nor Triton is loaded in vain."""
    return import_module(f"vllm_safe_sampler.sampling.{'cpu' if is_cpu else 'gpu'}")
