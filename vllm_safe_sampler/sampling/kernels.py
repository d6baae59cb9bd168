"""Picks the kernels for a tensor's device."""

import torch

from vllm_safe_sampler.sampling.fused_reference import fused_sample
from vllm_safe_sampler.sampling.reference import guard, recheck

__all__ = ["fused_sample", "guard", "recheck", "warm_up"]


def warm_up(device: torch.device, dtype: torch.dtype) -> None:
    """Compile or load the kernels for logits of `dtype` and of float32."""
    guard(torch.zeros(1, 2, dtype=dtype, device=device))
