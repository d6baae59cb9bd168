"""What the two models' options mean to vLLM, and which are refused before anything loads."""

import json
from typing import Any

from vllm.model_executor.models.config import VerifyAndUpdateConfig

# Options that change the arithmetic, and the values we implement. An unset option is fine.
MPT_ATTENTION_TYPES = {"attn_config.attn_type": ("multihead_attention",)}
_MPT_SUPPORTS: dict[str, tuple[Any, ...]] = {
    "attn_config.alibi": (True,),
    "attn_config.attn_logit_softcapping": (),
    "attn_config.attn_temperature_tuning.attn_scale": (0,),
    **MPT_ATTENTION_TYPES,
    "attn_config.fused_qkv": (True,),
    "attn_config.kv_dim": (),
    "attn_config.prefix_lm": (False,),
    "attn_config.qk_gn": (False,),
    "attn_config.rope": (False,),
    "attn_config.sliding_window_size": (-1,),
    "attention_bias": (),
    "block_overrides": (),
    "ffn_config.ffn_act_fn.approximate": ("none",),
    "ffn_config.ffn_act_fn.name": ("gelu",),
    "ffn_config.ffn_hidden_size": (),
    "ffn_config.ffn_type": ("mptmlp",),
    "final_logit_softcapping": (),
    "head_dim": (),
    "norm_type": ("low_precision_layernorm", "layernorm"),
}
_INTERNLM_SUPPORTS: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu",),
    "rotary.type": ("origin", "dynamic"),
}


class MptOptions(VerifyAndUpdateConfig):
    @staticmethod
    def verify_and_update_model_config(model_config: Any) -> None:
        config = model_config.hf_config
        supports = dict(_MPT_SUPPORTS)
        if isinstance(config.logit_scale, str):
            supports["logit_scale"] = ("inv_sqrt_d_model",)
        refuse_unsupported("MPT", config, supports)
        if model_config.architecture == "MptForCausalLM":
            config.expansion_ratio = 4  # What transformers' class builds, whatever it is told.


class InternLMOptions(VerifyAndUpdateConfig):
    @staticmethod
    def verify_and_update_model_config(model_config: Any) -> None:
        """Translate to Llama's options. Here, and not in the config, so `hf_overrides` count."""
        config = model_config.hf_config
        refuse_unsupported("InternLM", config, _INTERNLM_SUPPORTS)
        config.attention_bias = config.bias = getattr(config, "bias", True)
        # Up to max_position_embeddings, where vLLM stops, both rotary types are plain RoPE.
        if base := _option(config, "rotary.base"):
            config.rope_parameters["rope_theta"] = float(base)


def _option(config: Any, path: str) -> Any:
    for name in path.split("."):
        config = config.get(name) if isinstance(config, dict) else getattr(config, name, None)
    return config


def refuse_unsupported(model: str, config: Any, supports: dict[str, tuple[Any, ...]]) -> None:
    for path, choices in supports.items():
        if (value := _option(config, path)) not in (None, *choices):
            allowed = " or ".join(map(json.dumps, choices)) or "unset"
            raise ValueError(
                f"{model} with {path}={json.dumps(value)} is not supported: it must be {allowed}."
            )
