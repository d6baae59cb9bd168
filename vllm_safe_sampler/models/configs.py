"""The two models' config.json files, read without the checkpoints' remote code."""

from typing import Any

from transformers.models.llama.configuration_llama import LlamaConfig
from transformers.models.mpt import configuration_mpt


class MptConfig(configuration_mpt.MptConfig):
    """Takes `6` for `6.0`, as MosaicML's files have it and transformers' type checks do not.

    It keeps its parent's name, by which transformers' auto classes find their model.
    """

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        from vllm_safe_sampler.models.options import MPT_ATTENTION_TYPES, refuse_unsupported

        # Ahead of transformers, whose own refusal would offer a type that we lack.
        refuse_unsupported("MPT", config_dict, MPT_ATTENTION_TYPES)
        config = _floats(config_dict, "embedding_fraction", "logit_scale")
        attention = _floats(config.get("attn_config") or {}, "clip_qkv", "softmax_scale")
        attention["attn_pdrop"] = 0  # Declared an integer, and only training reads it.
        return super().from_dict({**config, "attn_config": attention}, **kwargs)


class InternLMConfig(LlamaConfig):
    model_type = "internlm"


def _floats(options: dict[str, Any], *names: str) -> dict[str, Any]:
    return options | {
        name: float(options[name]) for name in names if type(options.get(name)) is int
    }
