"""The architectures that can be scaled, and where in their layers."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Family:
    """Paths start at a decoder layer. The defaults are Llama's."""

    # The class's name, which is the same in vLLM and in transformers.
    layer_class: str
    # The norms that read the residual stream. The final one sits beside the list of layers.
    norms: tuple[str, ...] = ("input_layernorm", "post_attention_layernorm")
    final_norm: str = "norm"
    attention_out: str = "self_attn.o_proj"
    mlp_in: str = "mlp.gate_up_proj"
    activation: str = "mlp.act_fn"
    mlp_out: str = "mlp.down_proj"
    # RMS norms between a block and the stream, and what they add to their weight.
    post_norms: tuple[str, ...] = ()
    weight_offset: float = 0
    # The model types for which vLLM refuses float16.
    refused_types: tuple[str, ...] = ()
    # Options in config.json that wire a layer differently.
    unsupported_options: tuple[str, ...] = ()


_LLAMA = Family("LlamaDecoderLayer")
_GEMMA2 = Family(
    "Gemma2DecoderLayer",
    norms=("input_layernorm", "pre_feedforward_layernorm"),
    post_norms=("post_attention_layernorm", "post_feedforward_layernorm"),
    weight_offset=1,
    refused_types=("gemma2",),
)
_GEMMA3 = replace(
    _GEMMA2, layer_class="Gemma3DecoderLayer", refused_types=("gemma3", "gemma3_text")
)
_MPT = Family(
    "MptBlock",
    norms=("norm_1", "norm_2"),
    final_norm="norm_f",
    attention_out="attn.out_proj",
    mlp_in="ffn.up_proj",
    activation="ffn.act",
    mlp_out="ffn.down_proj",
)

FAMILIES = {
    "LlamaForCausalLM": _LLAMA,
    "MistralForCausalLM": Family("MistralDecoderLayer"),
    "Qwen2ForCausalLM": Family("Qwen2DecoderLayer"),
    "Qwen3ForCausalLM": Family("Qwen3DecoderLayer"),
    "Gemma2ForCausalLM": _GEMMA2,
    "Gemma3ForCausalLM": _GEMMA3,
    "Gemma3ForConditionalGeneration": _GEMMA3,
    "Glm4ForCausalLM": Family(
        "Glm4DecoderLayer",
        post_norms=("post_self_attn_layernorm", "post_mlp_layernorm"),
        refused_types=("glm4",),
    ),
    "MPTForCausalLM": _MPT,
    "MptForCausalLM": _MPT,
    "InternLMForCausalLM": _LLAMA,
    "BloomForCausalLM": Family(
        "BloomBlock",
        final_norm="ln_f",
        attention_out="self_attention.dense",
        mlp_in="mlp.dense_h_to_4h",
        activation="mlp.gelu_impl",
        mlp_out="mlp.dense_4h_to_h",
        unsupported_options=("apply_residual_connection_post_layernorm",),
    ),
}
