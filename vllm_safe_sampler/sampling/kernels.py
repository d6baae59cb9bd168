"""Picks the kernels for a tensor: numba's for the CPU, Triton's for any other device.

Plain torch stands in where they cannot be loaded, and where torch is tracing the caller.
"""

import logging
from functools import cache
from importlib import import_module
from types import ModuleType

import torch

from vllm_safe_sampler.sampling import plain_torch
from vllm_safe_sampler.sampling.memory import as_writable, is_traced
from vllm_safe_sampler.sampling.rows import RowParams

logger = logging.getLogger(__name__)


def guard(logits: torch.Tensor, flat_is_dead: bool = False) -> torch.Tensor:
    """Judge the model's own logits and repair them in place. Returns int32 verdicts."""
    kernels, logits = _route(logits)
    return kernels.guard(logits, flat_is_dead)


def recheck(
    logits: torch.Tensor, verdicts: torch.Tensor, masked: torch.Tensor, keep_finite: bool = False
) -> None:
    """Judge the `masked` rows again after masks and processors, updating both in place."""
    kernels, logits = _route(logits)
    kernels.recheck(logits, verdicts, masked, keep_finite)


def fused_sample(
    logits: torch.Tensor,
    params: RowParams,
    verdicts: torch.Tensor | None = None,
    flat_is_dead: bool = False,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns int64 tokens and int32 verdicts. Guards the logits too, unless given `verdicts`."""
    kernels, logits = _route(logits)
    return kernels.fused_sample(logits, params, verdicts, flat_is_dead)


def _route(logits: torch.Tensor) -> tuple[ModuleType, torch.Tensor]:
    if is_traced():
        return plain_torch, logits
    logits = as_writable("logits", logits)
    return backend(not is_gpu(logits.device)), logits


def is_gpu(device: torch.device) -> bool:
    """Whether tensors here take the GPU's path: Triton's kernels, and no wait for their values."""
    return device.type != "cpu"


def backend(is_cpu: bool) -> ModuleType:
    return _load("cpu" if is_cpu else "gpu")


@cache
def _load(name: str) -> ModuleType:
    """Imported on first use, so that neither numba nor Triton is loaded in vain."""
    try:
        return import_module(f"vllm_safe_sampler.sampling.{name}")
    except Exception as error:  # Compilers and loaders raise types of their own.
        logger.warning(
            "safe sampler: the %s kernels cannot be loaded; using slower plain torch. %s: %s",
            name.upper(),
            type(error).__name__,
            str(error).strip().partition("\n")[0],
        )
        return plain_torch
