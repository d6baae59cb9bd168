"""The options that the doctor can switch off, in the order in which it tries them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vllm.config import VllmConfig

PREFIX_CACHE, SPECULATION = "prefix_cache", "speculation"


@dataclass(frozen=True)
class Switch:
    title: str
    cure: str  # Follows "Serve".
    is_on: Callable[[VllmConfig], object]
    sets: dict[str, bool] = field(default_factory=dict)  # Fields of vLLM's `EngineArgs`.
    drops: tuple[str, ...] = ()  # Fields that start like this get their defaults back.


def _captures_or_compiles(config: VllmConfig) -> bool:
    modes = config.compilation_config.cudagraph_mode, config.compilation_config.mode
    return any(mode is not None and mode.name != "NONE" for mode in modes)


SWITCHES = {
    PREFIX_CACHE: Switch(
        "the prefix cache",
        "with --no-enable-prefix-caching",
        lambda config: config.cache_config.enable_prefix_caching,
        sets={"enable_prefix_caching": False},
        drops=("mamba_block_size",),  # vLLM refuses it without the cache.
    ),
    SPECULATION: Switch(
        "speculation",
        "without --speculative-config",
        lambda config: config.speculative_config,
        drops=("spec_", "speculative_", "per_request_spec_"),
    ),
    "cuda_graphs": Switch(
        "CUDA graphs or torch.compile",
        "with --enforce-eager",
        _captures_or_compiles,
        sets={"enforce_eager": True},
    ),
    "async_scheduling": Switch(
        "async scheduling",
        "with --no-async-scheduling",
        lambda config: config.scheduler_config.async_scheduling,
        sets={"async_scheduling": False},
    ),
}


def titles(names: list[str]) -> str:
    return ", ".join(SWITCHES[name].title for name in names)
