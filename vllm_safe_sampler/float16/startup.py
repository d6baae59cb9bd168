"""Start-up: let float16 through, refuse what would be wrong, then have every rank scale its model.

The engine asks its workers, so a node's own settings cannot matter.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from vllm_safe_sampler import settings
from vllm_safe_sampler.attach import hooks
from vllm_safe_sampler.attach.inspection import describe_missing, is_tested, missing_for
from vllm_safe_sampler.attach.seams import logger
from vllm_safe_sampler.float16 import FLAG, HEADROOM, CannotScaleError
from vllm_safe_sampler.float16.families import FAMILIES, Family

if TYPE_CHECKING:
    from vllm.config import ModelConfig, VllmConfig
    from vllm.v1.engine.core import EngineCore
    from vllm.v1.kv_cache_interface import KVCacheConfig
    from vllm.v1.worker.worker_base import WorkerWrapperBase

CACHE_KEY = "safe_sampler_float16_headroom"
# These read tokens, or the final norm's output, which is not scaled.
_DRAFT_METHODS = ("ngram", "ngram_gpu", "suffix", "draft_model", "eagle")


def allow_float16(stock: Callable[..., bool], model_type: str, dtype: torch.dtype) -> bool:
    is_cured = any(model_type in family.refused_types for family in FAMILIES.values())
    return is_cured or stock(model_type, dtype)


def check_config(stock: Callable[..., VllmConfig], *args: Any, **kwargs: Any) -> VllmConfig:
    """Fails in the caller's own process, and before the model is loaded."""
    _check(config := stock(*args, **kwargs))
    return config


def scale_on_workers(
    stock: Callable[..., KVCacheConfig], core: EngineCore, vllm_config: VllmConfig
) -> KVCacheConfig:
    """Runs once the model is loaded, and before vLLM first runs and compiles it."""
    _check(vllm_config)
    if is_active(vllm_config):
        ranks = core.collective_rpc(scale_rank)
        logger.info(
            "safe sampler: %s gives %dx headroom on %d worker(s)", FLAG, HEADROOM, len(ranks)
        )
    else:
        logger.info("safe sampler: %s does nothing in bfloat16, which has the range", FLAG)
    return stock(core, vllm_config)


def is_active(config: VllmConfig) -> bool:
    """bfloat16 is not an error, so that one command line serves GPUs with and without it."""
    return settings.safe_float16() and config.model_config.dtype != torch.bfloat16


def can_offer(config: VllmConfig) -> bool:
    """Whether the flag is something to try when this engine overflows."""
    is_plain = config.model_config.dtype == torch.float16 and not settings.safe_float16()
    # A tested release has the flag's names, so a hint need not cost the time to read them.
    return is_plain and (is_tested() or not missing_for(FLAG)) and _why_not(config) is None


def _check(config: VllmConfig) -> None:
    if not is_active(config):
        return
    if missing := missing_for(FLAG):
        raise CannotScaleError(describe_missing(missing))
    if reason := _why_not(config):
        raise CannotScaleError(reason)


def _why_not(config: VllmConfig) -> str | None:
    if reason := _why_not_model(config.model_config):
        return reason
    if (drafts := config.speculative_config) and drafts.method not in _DRAFT_METHODS:
        return (
            f"the speculative method {drafts.method} may read the hidden states that it scales. "
            f"It works with {', '.join(_DRAFT_METHODS)}"
        )
    if not isinstance(config.additional_config, dict):
        return "it needs a key in additional_config, which is not a dict"
    return None


def _why_not_model(model_config: ModelConfig) -> str | None:
    if (family := _family(model_config)) is None:
        names = " and ".join(model_config.architectures) or "this model"
        return f"it does not know the architecture {names}. It knows {', '.join(FAMILIES)}"
    for option in family.unsupported_options:
        if getattr(model_config.hf_text_config, option, None):
            return f"it does not know a model with {option}"
    return None


def _family(model_config: ModelConfig) -> Family | None:
    return next(filter(None, map(FAMILIES.get, model_config.architectures)), None)


def scale_rank(wrapper: WorkerWrapperBase) -> None:
    hooks.add_stand_ins()
    config, worker = wrapper.vllm_config, wrapper.worker
    _scale(worker.get_model(), config.model_config)
    # A draft model inherits float16, and when it overflows no draft is accepted.
    if (drafts := config.speculative_config) and drafts.method == "draft_model":
        draft_config, draft = drafts.draft_model_config, worker.get_draft_model()
        if draft is not None and _why_not_model(draft_config) is None:
            _scale(draft, draft_config)


def _scale(model: torch.nn.Module, model_config: ModelConfig) -> None:
    # Not at the top: the engine imports this module, and CPU workers must import layers last.
    from vllm_safe_sampler.float16.scaling import scale_model

    family = _family(model_config)
    assert family is not None
    scale_model(model, family)
    # Each compiled module hashes its own config. Setting the key here ties it to the scaling.
    for module in model.modules():
        if config := vars(module).get("vllm_config"):
            config.additional_config = {**config.additional_config, CACHE_KEY: HEADROOM}
