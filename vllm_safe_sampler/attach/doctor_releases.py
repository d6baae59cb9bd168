"""Where the releases differ in what only the doctor uses.

Delete an item when its releases leave the window. Importing this must not import vLLM.
"""

from __future__ import annotations

import functools
import importlib
from collections import defaultdict
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from vllm_safe_sampler.attach.table import NEEDS

if TYPE_CHECKING:
    import argparse

    import torch
    from vllm.renderers import BaseRenderer


def moved(name: str) -> Any:
    """What the table has under `module | older module`."""
    newer, older = next(need.modules for need in NEEDS if need.name == name)
    try:
        return getattr(importlib.import_module(newer), name)
    except ModuleNotFoundError as error:
        if not newer.startswith(str(error.name)):
            raise
    return getattr(importlib.import_module(older), name)


def configure_chat(renderer: BaseRenderer, args: argparse.Namespace) -> dict[str, Any]:
    """Applies the server's chat options, and returns those that `OnlineRenderer` must be given."""
    options = {
        "chat_template": moved("load_chat_template")(args.chat_template),
        "chat_template_content_format": args.chat_template_content_format,
        "trust_request_chat_template": args.trust_request_chat_template,
        "default_chat_template_kwargs": args.default_chat_template_kwargs,
    }
    if hasattr(args, "reasoning_effort_map"):  # 0.29 to 0.32 have no such option.
        options["reasoning_effort_map"] = args.reasoning_effort_map
    if not hasattr(renderer, "set_chat_template_config"):  # 0.29 to 0.35.
        return options
    from vllm.renderers.types import ChatTemplateConfig

    renderer.set_chat_template_config(ChatTemplateConfig(**options))
    return {}


def watch_shards(
    layer: torch.nn.Module, replace: Callable[[object, str, object], None]
) -> Callable[[], list[str]]:
    """For after the load: which parts of a stacked layer got nothing, as in `bias.k`.

    0.29 to 0.33 keep no record of that, so there we `replace` each parameter's loader to keep one.
    """
    from vllm.model_executor.layers.linear import MergedColumnParallelLinear, QKVParallelLinear

    if hasattr(layer, "pop_missing_shards"):
        return layer.pop_missing_shards  # type: ignore[return-value]
    if not isinstance(layer, MergedColumnParallelLinear | QKVParallelLinear):
        return list
    sizes = layer.output_sizes
    shard_ids = "qkv" if isinstance(layer, QKVParallelLinear) else range(len(sizes))
    expected = [shard for shard, size in zip(shard_ids, sizes, strict=False) if size]
    loaded: dict[str, set[object]] = defaultdict(set)

    def load(name: str, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        shard = args[2] if len(args) > 2 else kwargs.get("loaded_shard_id")
        # No id means that the checkpoint has them stacked already.
        shards = expected if shard is None else shard if isinstance(shard, tuple) else [shard]
        loaded[name].update(shards)
        return stock(*args, **kwargs)

    for name, parameter in layer.named_parameters(recurse=False):
        if stock := getattr(parameter, "weight_loader", None):
            replace(parameter, "weight_loader", functools.partial(load, name, stock))
    return lambda: [
        f"{name}.{shard}" for name in loaded for shard in expected if shard not in loaded[name]
    ]
