"""MPT and first-generation InternLM, which vLLM has dropped."""

import contextlib
from collections.abc import Iterator
from types import ModuleType

from vllm_safe_sampler.attach.seams import logger


@contextlib.contextmanager
def _never_raising() -> Iterator[None]:
    """Registration runs inside vLLM's own imports, under policy `off` too."""
    try:
        yield
    except Exception as error:
        logger.warning("safe sampler: cannot add MPT and InternLM to this vLLM: %r", error)


@_never_raising()
def register(registry_module: ModuleType) -> None:
    """Add each architecture that vLLM lacks. A model's code is imported only to serve it."""
    from vllm.model_executor.models.config import MODELS_CONFIG_MAP

    from vllm_safe_sampler.models.options import InternLMOptions, MptOptions

    registry = registry_module.ModelRegistry
    for architecture, model_class, options in (
        ("MPTForCausalLM", "mpt:MptForCausalLM", MptOptions),
        ("MptForCausalLM", "mpt:MptForCausalLM", MptOptions),
        ("InternLMForCausalLM", "internlm:InternLMForCausalLM", InternLMOptions),
    ):
        if architecture not in registry.get_supported_archs():
            MODELS_CONFIG_MAP[architecture] = options
            registry.register_model(architecture, f"{__name__}.{model_class}")


@_never_raising()
def register_configs(config_module: ModuleType) -> None:
    """A class in this table of vLLM's takes the place of a checkpoint's remote code."""
    from vllm_safe_sampler.models.configs import InternLMConfig, MptConfig

    for config_class in InternLMConfig, MptConfig:
        config_module._CONFIG_REGISTRY.setdefault(config_class.model_type, config_class)
