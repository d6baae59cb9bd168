"""What `--safe-float16` needs from vLLM. Without the flag, none of it is patched or required.

The modules of each architecture are in `float16/families.py`, and are checked on the loaded model.
"""

from __future__ import annotations

import functools
import importlib.metadata
from typing import TYPE_CHECKING

from vllm_safe_sampler.attach.inspection import Source
from vllm_safe_sampler.attach.needs import Need, placed
from vllm_safe_sampler.attach.table import TESTED_RELEASES

if TYPE_CHECKING:
    import torch

_NEEDS: dict[str, list[str | Need]] = {
    "vllm.config.model": [
        Need("_is_valid_dtype(model_type, dtype)", hook="float16.startup:allow_float16"),
        Need("_check_valid_dtype(model_type, dtype)", hook="float16.startup:allow_float16"),
    ],
    "vllm.engine.arg_utils:EngineArgs": [
        Need("create_engine_config()", hook="float16.startup:check_config"),
    ],
    "vllm.v1.engine.core:EngineCore": [
        Need("_initialize_kv_caches(vllm_config)", hook="float16.startup:scale_on_workers"),
        "collective_rpc(method)",
    ],
    "vllm.config.vllm:VllmConfig": ["model_config", "speculative_config", "additional_config"],
    "vllm.config.model:ModelConfig": ["dtype", "architectures", "hf_text_config"],
    "vllm.config.speculative:SpeculativeConfig": ["method", "draft_model_config"],
    "vllm.v1.worker.worker_base:WorkerWrapperBase": ["worker", "vllm_config"],
    "vllm.v1.worker.gpu_worker:Worker": ["get_model()", "get_draft_model()"],
    "vllm.compilation.wrapper:TorchCompileWithNoGuardsWrapper": ["vllm_config"],
    "vllm.ir.ops.layernorm": ["rms_norm(x, weight, epsilon)"],
    "vllm.model_executor.layers.layernorm:RMSNorm": ["weight", "variance_epsilon"],
    "vllm.model_executor.layers.layernorm:GemmaRMSNorm": ["weight", "variance_epsilon"],
    "vllm.model_executor.layers.linear:UnquantizedLinearMethod": ["apply(layer, x, bias)"],
    **{
        f"vllm.model_executor.layers.linear:{kind}ParallelLinear": [
            *("bias", "prefix", "quant_method", "params_dtype", "input_size_per_partition"),
        ]
        for kind in ("Column", "Row")
    },
    "vllm.lora.layers.base_linear:BaseLinearLayerWithLoRA": ["base_layer"],
    "vllm.model_executor.models.utils": ["PPMissingLayer"],
}

HOOKS = [need for need in placed(_NEEDS) if need.hook]


@functools.cache
def why_unfit() -> str | None:
    """Which names the installed vLLM lacks, if any."""
    source = Source()
    if missing := ", ".join(str(need) for need in placed(_NEEDS) if not source.has(need)):
        version = importlib.metadata.version("vllm")
        return f"vLLM {version} has no {missing}. The tested releases are {TESTED_RELEASES}"
    return None


def without_quantisation(activation: torch.nn.Module) -> torch.nn.Module:
    """From 0.35, the transformers backend wraps it, to quantise for the next layer in one go."""
    is_wrapped = type(activation).__name__ == "ActAndMulQuant"
    return activation.get_submodule("act") if is_wrapped else activation


def lora_defers_bias() -> bool:
    """From 0.36, a platform may have LoRA layers add their bias outside the kernel."""
    from vllm.platforms import current_platform

    can_defer = hasattr(type(current_platform), "defer_lora_linear_bias")
    return can_defer and current_platform.defer_lora_linear_bias()
