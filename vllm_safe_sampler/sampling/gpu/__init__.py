"""The Triton kernels. They launch on the logits' device and current stream, and never wait.

Triton reads annotations as instructions, so its functions carry only those meant for it.
"""

from vllm_safe_sampler.sampling.gpu.fused import fused_sample
from vllm_safe_sampler.sampling.gpu.judge import guard, recheck

__all__ = ["fused_sample", "guard", "recheck"]
