"""Picks the kernels for a tensor's device."""

from vllm_safe_sampler.sampling.reference import guard, recheck

__all__ = ["guard", "recheck"]
