"""Start-up: refuse what would bypass us, then protect every rank and the scheduler."""

from collections.abc import Callable
from typing import Any

import torch
from vllm import envs

import vllm_safe_sampler
from vllm_safe_sampler import settings
from vllm_safe_sampler.attach import hooks
from vllm_safe_sampler.attach.seams import UnprotectedError, adopt, logger
from vllm_safe_sampler.engine import kv_cache
from vllm_safe_sampler.engine.core import SafeEngineCore
from vllm_safe_sampler.settings import identity
from vllm_safe_sampler.worker import setup


def create_engine_config(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Fails in the caller's own process, and before the model is loaded."""
    hooks.install()
    config = stock(*args, **kwargs)
    if generates(config):
        if envs.VLLM_RAISE_ON_LOGIT_NANS:
            raise UnprotectedError("VLLM_RAISE_ON_LOGIT_NANS asks for one NaN to kill the engine")
        if envs.VLLM_USE_RUST_FRONTEND:
            raise UnprotectedError("VLLM_USE_RUST_FRONTEND bypasses admission and error replies")
    return config


def protect_workers(stock: Callable[..., Any], core: Any, config: Any) -> Any:
    """Runs once the model is loaded, and before vLLM profiles and warms up the sampler."""
    hooks.install()
    if not generates(config):
        return stock(core, config)
    ranks = _ask_ranks(core)
    if _may_fuse(config):
        if all(rank.can_fuse for rank in ranks):
            core.collective_rpc(setup.enable_fusion)
        elif settings.fused_on_gpu():
            logger.warning("safe sampler: the fused kernel is wrong here; using vLLM's sampling")

    if config.parallel_config.distributed_executor_backend == "external_launcher":
        kv_config, num_active = _with_launched_peers(lambda: stock(core, config))
        num_ranks = torch.distributed.get_world_size()
    else:
        kv_config, num_active = stock(core, config), len(ranks)
        num_ranks = config.parallel_config.world_size
    if num_active != num_ranks:
        raise UnprotectedError(f"only {num_active} of {num_ranks} workers run {identity()}")
    policy = settings.policy()
    logger.info("safe sampler active on %d/%d workers, policy %s", num_active, num_ranks, policy)
    kv_cache.zero_new_blocks(kv_config)
    wider_dtype = None
    if config.model_config.dtype == torch.float16:
        wider_dtype = "bfloat16" if all(rank.has_bfloat16 for rank in ranks) else "float32"
    adopt(core, SafeEngineCore).set_up(wider_dtype)
    return kv_config


def initialize_from_config(stock: Callable[..., Any], executor: Any, kv_configs: list[Any]) -> Any:
    """The workers' side of zeroing. `protect_workers` sees to the scheduler's."""
    if generates(executor.vllm_config):
        for kv_config in kv_configs:
            kv_cache.zero_new_blocks(kv_config)
    return stock(executor, kv_configs)


def generates(config: Any) -> bool:
    return config.model_config.runner_type != "pooling"


def _ask_ranks(core: Any) -> list[setup.RankStatus]:
    try:
        ranks = core.collective_rpc(setup.protect, args=(settings.fused_on_gpu(),))
    except UnprotectedError:
        raise
    except Exception as error:
        raise UnprotectedError(f"a worker could not install it ({error})") from error
    for number, rank in enumerate(ranks):
        if rank.version != vllm_safe_sampler.__version__:
            raise UnprotectedError(f"rank {number} has version {rank.version}, not {identity()}")
    return ranks


def _may_fuse(config: Any) -> bool:
    """These modes need vLLM's own noise, arithmetic or processed logits."""
    return not (
        envs.VLLM_BATCH_INVARIANT
        or config.watermark_config is not None
        or config.model_config.use_fp64_gumbel
        or config.model_config.return_sampling_mask
    )


def _with_launched_peers(synchronised: Callable[[], Any]) -> tuple[Any, int]:
    """Count the ranks like this one, where each has its own engine and none can ask another.

    A collective of our own would hang on a rank without the package, so lean on one of vLLM's.
    """
    store = torch.distributed.distributed_c10d._get_default_store()
    store.set(f"safe_sampler/{identity()}/{torch.distributed.get_rank()}", "")
    result = synchronised()
    peers = range(torch.distributed.get_world_size())
    return result, sum(store.check([f"safe_sampler/{identity()}/{rank}"]) for rank in peers)
