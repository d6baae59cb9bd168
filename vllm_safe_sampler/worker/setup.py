"""What the engine asks of every rank before it serves."""

import importlib.metadata
from typing import TYPE_CHECKING, NamedTuple

import torch

import vllm_safe_sampler
from vllm_safe_sampler.attach import hooks
from vllm_safe_sampler.attach.seams import UnprotectedError, adopt, logger

if TYPE_CHECKING:
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    from vllm_safe_sampler.worker.runner import SafeModelRunner


class RankStatus(NamedTuple):
    version: str
    can_fuse: bool
    has_bfloat16: bool


def versions() -> str:
    """The engine has checked only its own vLLM against the table."""
    return f"{vllm_safe_sampler.__version__} on vLLM {importlib.metadata.version('vllm')}"


def protect(
    wrapper: "WorkerWrapperBase", try_fusion: bool, fuse_on_gpu: bool, only_observes: bool
) -> RankStatus:
    hooks.add_stand_ins()
    # Not at the top: the engine imports this module, and CPU workers must import these last.
    from vllm.platforms import current_platform
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

    from vllm_safe_sampler.sampling import kernels
    from vllm_safe_sampler.worker.runner import SafeModelRunner
    from vllm_safe_sampler.worker.updates import SafeWorker

    worker = wrapper.worker
    if not isinstance(runner := worker.model_runner, GPUModelRunner):
        raise UnprotectedError(f"{type(runner).__name__} has a sampler of its own")
    adopt(worker, SafeWorker).set_up_worker(only_observes)
    if runner.model_config.runner_type == "pooling":
        from vllm_safe_sampler.pooling.runner import SafePoolingRunner

        adopt(runner, SafePoolingRunner).set_up(worker.rank)
        can_fuse = False
    else:
        adopt(runner, SafeModelRunner).set_up(worker.rank, only_observes)
        try_fusion &= fuse_on_gpu or not kernels.is_gpu(runner.device)
        can_fuse = try_fusion if runner.sampler is None else _prepare_kernels(runner, try_fusion)
    return RankStatus(versions(), can_fuse, torch.bfloat16 in current_platform.supported_dtypes)


def enable_fusion(wrapper: "WorkerWrapperBase") -> None:
    wrapper.worker.model_runner.choose_sampling(fuses=True)


def _prepare_kernels(runner: "SafeModelRunner", try_fusion: bool) -> bool:
    """Compile the kernels before a request waits for them, and try them on this very device."""
    from vllm_safe_sampler.sampling import gpu, kernels, reference
    from vllm_safe_sampler.sampling.self_check import fused_agrees, guard_agrees

    shape = runner.device, runner.model_config.head_dtype, runner.model_config.get_vocab_size()
    on_cpu = not kernels.is_gpu(runner.device)
    if on_cpu:
        kernels.backend(is_cpu=True)  # Importing it compiles it.
    elif guard_agrees(*shape):
        # Checking the tensor would slow each launch, and vLLM gives it to Triton unchecked too.
        runner.choose_sampling(guard=gpu)
    else:
        logger.warning("safe sampler: the guard kernel is wrong here; using slower plain torch")
        runner.choose_sampling(guard=reference)
        return False
    if not try_fusion:
        return False

    from vllm_safe_sampler.worker.fused_sampler import draws_as_stock_does

    if not draws_as_stock_does(runner.device):
        logger.warning("safe sampler: no fused sampling, as this vLLM draws other random numbers")
        return False
    if not on_cpu and not fused_agrees(*shape):
        logger.warning("safe sampler: the fused kernel is wrong here; using vLLM's sampling")
        return False
    return True
