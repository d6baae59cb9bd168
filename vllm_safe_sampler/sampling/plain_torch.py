"""The references as a backend, for wherever the kernels cannot run."""

from vllm_safe_sampler.sampling.fused_reference import fused_sample
from vllm_safe_sampler.sampling.reference import guard, recheck

__all__ = ["fused_sample", "guard", "recheck"]
