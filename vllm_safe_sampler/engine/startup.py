"""Start-up: refuse what would bypass us, then protect every rank and the scheduler."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from vllm import envs

from vllm_safe_sampler import settings
from vllm_safe_sampler.attach import hooks, releases
from vllm_safe_sampler.attach.inspection import inspect_vllm, missing_for_options
from vllm_safe_sampler.attach.seams import UnprotectedError, adopt, logger, require_names
from vllm_safe_sampler.attach.table import FUSED_SAMPLING, GUARD
from vllm_safe_sampler.contract.messages import overflow_advice, wider_dtype
from vllm_safe_sampler.float16.startup import can_offer
from vllm_safe_sampler.worker import setup

if TYPE_CHECKING:
    from vllm.config.vllm import VllmConfig
    from vllm.v1.engine.core import EngineCore
    from vllm.v1.kv_cache_interface import KVCacheConfig


def create_engine_config(stock: Callable[..., VllmConfig], *args: Any, **kwargs: Any) -> VllmConfig:
    """Fails in the caller's own process, and before the model is loaded."""
    _check_vllm()
    config = stock(*args, **kwargs)
    require_names(missing_for_options(config))
    if envs.VLLM_RAISE_ON_LOGIT_NANS and config.model_config.runner_type != "pooling":
        raise UnprotectedError("VLLM_RAISE_ON_LOGIT_NANS asks for one NaN to kill the engine")
    if cause := releases.why_v1_runner(config):
        raise UnprotectedError(f"this vLLM picks its V1 model runner because of {cause}")
    return config


def protect_workers(
    stock: Callable[..., KVCacheConfig], core: EngineCore, vllm_config: VllmConfig
) -> KVCacheConfig:
    """Runs once the model is loaded, and before vLLM profiles and warms up the sampler."""
    _check_vllm()
    require_names(missing_for_options(vllm_config))
    # Only now: importing them needs the names that have just been checked.
    from vllm_safe_sampler.engine.core import SafeEngineCore
    from vllm_safe_sampler.engine.kv_cache import zero_new_blocks

    for feature, names in inspect_vllm(GUARD).lost.items():
        logger.warning(
            "safe sampler: without %s, as this vLLM has no %s", feature, ", ".join(names)
        )
    ranks = _ask_ranks(core, _may_fuse(vllm_config))
    if vllm_config.parallel_config.distributed_executor_backend == "external_launcher":
        kv_config, ranks = _with_launched_peers(ranks[0], lambda: stock(core, vllm_config))
        _fuse_if_all_can(core, ranks)
        num_ranks = torch.distributed.get_world_size()
    else:
        _fuse_if_all_can(core, ranks)
        kv_config, num_ranks = stock(core, vllm_config), vllm_config.parallel_config.world_size
    if len(ranks) != num_ranks:
        raise UnprotectedError(
            f"only {len(ranks)} of {num_ranks} workers run {settings.identity()}"
        )
    policy = settings.policy()
    logger.info("safe sampler active on %d/%d workers, policy %s", len(ranks), num_ranks, policy)

    if not settings.only_observes():
        zero_new_blocks(kv_config)
    has_bfloat16 = all(rank.has_bfloat16 for rank in ranks)
    wider = wider_dtype(vllm_config.model_config.dtype, has_bfloat16)
    adopt(core, SafeEngineCore).set_up(overflow_advice(wider, can_offer(vllm_config)))
    return kv_config


def _check_vllm() -> None:
    hooks.install()
    require_names(inspect_vllm(GUARD).missing)


def _ask_ranks(core: EngineCore, try_fusion: bool) -> list[setup.RankStatus]:
    try:
        options = try_fusion, settings.fused_on_gpu(), settings.only_observes()
        ranks = core.collective_rpc(setup.protect, args=options)
    except UnprotectedError:
        raise
    except Exception as error:
        raise UnprotectedError(f"a worker could not install it ({error})") from error
    for number, rank in enumerate(ranks):
        if rank.version != setup.versions():
            raise UnprotectedError(
                f"rank {number} has version {rank.version}, not {setup.versions()}"
            )
    return ranks


def _may_fuse(config: VllmConfig) -> bool:
    if FUSED_SAMPLING in inspect_vllm(GUARD).lost:
        return False
    # These modes need vLLM's own noise, arithmetic or processed logits.
    return not (
        settings.only_observes()
        or envs.VLLM_BATCH_INVARIANT
        or config.watermark_config is not None
        or config.model_config.use_fp64_gumbel
        or config.model_config.return_sampling_mask
    )


def _fuse_if_all_can(core: EngineCore, ranks: list[setup.RankStatus]) -> None:
    """Ranks must sample the same token, which two kernels could round differently."""
    if all(rank.can_fuse for rank in ranks):
        core.collective_rpc(setup.enable_fusion)


def _with_launched_peers(
    own: setup.RankStatus, synchronised: Callable[[], KVCacheConfig]
) -> tuple[KVCacheConfig, list[setup.RankStatus]]:
    """Finds the ranks like this one, where each has its own engine and none can ask another.

    A collective of our own would hang on a rank without the package, so lean on one of vLLM's.
    """
    store = torch.distributed.distributed_c10d._get_default_store()
    prefix = f"safe_sampler/{settings.identity()}"
    store.set(f"{prefix}/{torch.distributed.get_rank()}", json.dumps(own))
    result = synchronised()
    keys = [f"{prefix}/{rank}" for rank in range(torch.distributed.get_world_size())]
    peers = [json.loads(store.get(key)) for key in keys if store.check([key])]
    return result, [setup.RankStatus(*peer) for peer in peers]
