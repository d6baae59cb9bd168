"""What the doctor needs from vLLM besides the guard's table, and where the releases differ in it.

Delete an item when its releases leave the window. Importing this must not import vLLM.
"""

from __future__ import annotations

import functools
import importlib.util
from collections import defaultdict
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from vllm_safe_sampler.attach.inspection import Source
from vllm_safe_sampler.attach.needs import Need, placed

if TYPE_CHECKING:
    import argparse

    import torch
    from vllm.renderers import BaseRenderer

# 0.29 to 0.32 have the second.
CLI_ARGS = "vllm.entrypoints.common.cli_args | vllm.entrypoints.launchers.cli_args"
# 0.29 to 0.31 have the second.
CHAT_UTILS = "vllm.renderers.chat_utils | vllm.entrypoints.chat_utils"

_TO_PARAMS = "to_sampling_params(max_tokens, default_sampling_params)"
_NEEDS: dict[str, list[str | Need]] = {
    CLI_ARGS: ["make_arg_parser(parser)"],
    CHAT_UTILS: ["load_chat_template"],
    "vllm.utils.argparse_utils": ["FlexibleArgumentParser"],
    "vllm.utils.import_utils": ["resolve_obj_by_qualname(qualname)"],
    "vllm.engine.arg_utils:EngineArgs": [
        *("from_cli_args()", "create_model_config()", "kv_offloading_size", "async_scheduling"),
    ],
    "vllm.config.vllm:VllmConfig": ["additional_config"],
    "vllm.config.parallel:ParallelConfig": ["worker_cls"],
    "vllm.config.model:ModelConfig": [
        *("get_and_verify_max_len(max_model_len)", "get_diff_sampling_param()"),
    ],
    "vllm.v1.engine.llm_engine:LLMEngine": [
        "__init__(vllm_config, executor_class, log_stats=, multiprocess_mode=)",
        *("add_request(request_id, prompt, params, lora_request=)", "step()", "renderer"),
        *("has_unfinished_requests()", "collective_rpc(method)", "get_tokenizer()"),
        "get_supported_tasks()",
    ],
    "vllm.exceptions": ["VLLMClientError"],
    "vllm.entrypoints.openai.chat_completion.protocol:ChatCompletionRequest": [_TO_PARAMS],
    "vllm.entrypoints.openai.completion.protocol:CompletionRequest": [_TO_PARAMS],
    "vllm.entrypoints.serve.utils.api_utils": [
        "get_max_tokens(max_model_len, max_tokens, input_length, default_sampling_params)",
    ],
    "vllm.renderers.online_renderer:OnlineRenderer": [
        "__init__(model_config, renderer, request_logger=, enable_auto_tools=, tool_parser=)",
        *("render_chat(request)", "render_completion(request)"),
    ],
    "vllm.v1.worker.worker_base:WorkerBase": ["load_model()", "model_runner"],
    "vllm.v1.worker.gpu.model_runner:GPUModelRunner": ["prepare_inputs()", "get_model()"],
    "vllm.v1.worker.gpu.input_batch:InputBatch": [
        *("req_ids", "num_tokens", "num_tokens_after_padding", "query_start_loc_np"),
        *("positions", "logits_indices"),
    ],
    "vllm.model_executor.model_loader.default_loader:DefaultModelLoader": [
        *("load_weights(model, model_config)", "enable_weights_track"),
    ],
    "vllm.model_executor.layers.linear": ["MergedColumnParallelLinear", "QKVParallelLinear"],
    "vllm.model_executor.layers.quantization.kv_cache": ["BaseKVCacheMethod"],
}


def missing_names() -> list[str]:
    """Read from the source, so that nothing has failed on one of them yet."""
    source = Source()
    return [str(need) for need in placed(_NEEDS) if not source.has(need)]


def moved(place: str, name: str) -> Any:
    """`name` from a place that is written `module | older module`."""
    newer, older = place.split(" | ")
    try:
        return getattr(importlib.import_module(newer), name)
    except ModuleNotFoundError as error:
        if not newer.startswith(str(error.name)):
            raise
    return getattr(importlib.import_module(older), name)


def configure_chat(renderer: BaseRenderer, args: argparse.Namespace) -> dict[str, Any]:
    """Applies the server's chat options, and returns those that `OnlineRenderer` must be given."""
    options = {
        "chat_template": moved(CHAT_UTILS, "load_chat_template")(args.chat_template),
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
