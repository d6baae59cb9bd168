"""What the engine asks of every rank before it serves."""

from dataclasses import dataclass
from typing import Any

import torch

import vllm_safe_sampler
from vllm_safe_sampler.attach.seams import UnprotectedError, adopt, logger


@dataclass(frozen=True)
class RankStatus:
    version: str
    can_fuse: bool
    has_bfloat16: bool


def protect(wrapper: Any, fuse_on_gpu: bool) -> RankStatus:
    # Not at the top: the engine imports this module, and CPU workers must import these last.
    from vllm.platforms import current_platform
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

    from vllm_safe_sampler.worker.findings import WeightFindings
    from vllm_safe_sampler.worker.runner import SafeModelRunner, SafeWorker

    worker = wrapper.worker
    if not isinstance(worker.model_runner, GPUModelRunner):
        raise UnprotectedError(f"{type(worker.model_runner).__name__} has a sampler of its own")
    adopt(worker, SafeWorker, needs=("_weight_update_active",))
    runner = adopt(worker.model_runner, SafeModelRunner, needs=("masked_token_ids",))
    runner.worker = worker
    runner.set_up_intake()
    runner.protect_sampling()
    worker.safe_sampler_findings = WeightFindings(runner, worker.rank)
    can_fuse = runner.sampler is None or _prepare_kernels(runner, fuse_on_gpu)
    has_bfloat16 = torch.bfloat16 in current_platform.supported_dtypes
    return RankStatus(vllm_safe_sampler.__version__, can_fuse, has_bfloat16)


def enable_fusion(wrapper: Any) -> None:
    if (sampler := wrapper.worker.model_runner.sampler) is not None:
        sampler.fuses = True


def _prepare_kernels(runner: Any, fuse_on_gpu: bool) -> bool:
    """Compile the kernels before a request waits for them, and try them on this very device."""
    from vllm_safe_sampler.sampling import kernels, reference

    device, dtype = runner.device, runner.model_config.head_dtype
    if device.type == "cpu":
        kernels.backend(is_cpu=True)  # Importing it compiles it.
        return True

    from vllm_safe_sampler.sampling.self_check import fused_agrees, guard_agrees

    if not guard_agrees(device, dtype, runner.vocab_size):
        logger.warning("safe sampler: the guard kernel is wrong here; using slower plain torch")
        runner.sampler.kernels = reference
        return False
    return fuse_on_gpu and fused_agrees(device, dtype, runner.vocab_size)
