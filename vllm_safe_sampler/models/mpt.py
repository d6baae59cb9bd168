"""MPT: a GPT-style decoder with ALiBi in place of position embeddings."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from vllm.compilation.decorators import support_torch_compile
from vllm.config import VllmConfig
from vllm.distributed import get_pp_group, get_tp_group
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.linear import (
    ColumnParallelLinear,
    QKVParallelLinear,
    RowParallelLinear,
)
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)
from vllm.model_executor.models.interfaces import SupportsPP
from vllm.model_executor.models.utils import (
    AutoWeightsLoader,
    make_empty_intermediate_tensors_factory,
    make_layers,
    maybe_prefix,
)
from vllm.sequence import IntermediateTensors


def alibi_slopes(num_heads: int, bias_max: float) -> list[float]:
    """A geometric series for the next power of two; fewer heads take its even terms first."""
    count = 1 << (num_heads - 1).bit_length()
    slopes = [2 ** (-bias_max * term / count) for term in range(1, count + 1)]
    return slopes if count == num_heads else (slopes[1::2] + slopes[::2])[:num_heads]


def _layer_norm(config: Any) -> nn.LayerNorm:
    epsilon = getattr(config, "norm_eps", config.layer_norm_epsilon)
    return nn.LayerNorm(config.d_model, eps=epsilon, bias=not config.no_bias)


def _linear_options(vllm_config: VllmConfig, prefix: str) -> dict[str, Any]:
    return {
        "bias": not vllm_config.model_config.hf_config.no_bias,
        "quant_config": vllm_config.quant_config,
        "prefix": prefix,
        "return_bias": False,
    }


class MptAttention(nn.Module):
    def __init__(self, vllm_config: VllmConfig, prefix: str) -> None:
        super().__init__()
        config = vllm_config.model_config.hf_config
        options, width = config.attn_config, config.d_model
        head_size = width // config.n_heads
        self.Wqkv = QKVParallelLinear(
            width, head_size, config.n_heads, **_linear_options(vllm_config, f"{prefix}.Wqkv")
        )
        self.clip_qkv, self.qk_ln = options.clip_qkv, options.qk_ln
        if self.qk_ln:
            self.q_ln, self.k_ln = _layer_norm(config), _layer_norm(config)

        num_heads = self.Wqkv.num_heads
        first_head = get_tp_group().rank_in_group * num_heads
        self.own_features = slice(first_head * head_size, (first_head + num_heads) * head_size)
        slopes = alibi_slopes(config.n_heads, options.alibi_bias_max)
        self.attn = Attention(
            num_heads,
            head_size,
            scale=options.softmax_scale or head_size**-0.5,
            alibi_slopes=slopes[first_head : first_head + num_heads],
            cache_config=vllm_config.cache_config,
            quant_config=vllm_config.quant_config,
            prefix=f"{prefix}.attn",
        )
        self.out_proj = RowParallelLinear(
            width, width, **_linear_options(vllm_config, f"{prefix}.out_proj")
        )

    def forward(self, hidden_states: torch.Tensor) -> torch.Tensor:
        qkv = self.Wqkv(hidden_states)
        if self.clip_qkv:
            qkv = qkv.clamp(-self.clip_qkv, self.clip_qkv)
        query, key, value = qkv.chunk(3, dim=-1)
        if self.qk_ln:
            query, key = self._normalised(query, self.q_ln), self._normalised(key, self.k_ln)
        return self.out_proj(self.attn(query, key, value))

    def _normalised(self, shard: torch.Tensor, norm: nn.LayerNorm) -> torch.Tensor:
        """The norm spans all heads, so it needs those of the other ranks too."""
        return norm(get_tp_group().all_gather(shard.contiguous()))[:, self.own_features]


class MptMLP(nn.Module):
    def __init__(self, vllm_config: VllmConfig, prefix: str) -> None:
        super().__init__()
        config = vllm_config.model_config.hf_config
        width, inner = config.d_model, config.expansion_ratio * config.d_model
        self.up_proj = ColumnParallelLinear(
            width, inner, **_linear_options(vllm_config, f"{prefix}.up_proj")
        )
        self.act = nn.GELU()
        self.down_proj = RowParallelLinear(
            inner, width, **_linear_options(vllm_config, f"{prefix}.down_proj")
        )

    def forward(self, hidden_states: torch.Tensor) -> torch.Tensor:
        return self.down_proj(self.act(self.up_proj(hidden_states)))


class MptBlock(nn.Module):
    def __init__(self, vllm_config: VllmConfig, prefix: str) -> None:
        super().__init__()
        config = vllm_config.model_config.hf_config
        self.norm_1 = _layer_norm(config)
        self.attn = MptAttention(vllm_config, f"{prefix}.attn")
        self.norm_2 = _layer_norm(config)
        self.ffn = MptMLP(vllm_config, f"{prefix}.ffn")

    def forward(self, hidden_states: torch.Tensor) -> torch.Tensor:
        hidden_states = hidden_states + self.attn(self.norm_1(hidden_states))
        return hidden_states + self.ffn(self.norm_2(hidden_states))


@support_torch_compile
class MptModel(nn.Module):
    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__()
        config = vllm_config.model_config.hf_config
        self.wte = VocabParallelEmbedding(config.vocab_size, config.d_model)
        self.start_layer, self.end_layer, self.blocks = make_layers(
            config.n_layers, lambda prefix: MptBlock(vllm_config, prefix), f"{prefix}.blocks"
        )
        self.norm_f = _layer_norm(config)

    def forward(
        self,
        input_ids: torch.Tensor | None,
        positions: torch.Tensor,
        intermediate_tensors: IntermediateTensors | None,
        inputs_embeds: torch.Tensor | None,
    ) -> torch.Tensor | IntermediateTensors:
        if get_pp_group().is_first_rank:
            hidden_states = self.wte(input_ids) if inputs_embeds is None else inputs_embeds
        else:
            assert intermediate_tensors is not None
            hidden_states = intermediate_tensors["hidden_states"]
        for index in range(self.start_layer, self.end_layer):
            hidden_states = self.blocks[index](hidden_states)
        if get_pp_group().is_last_rank:
            return self.norm_f(hidden_states)
        return IntermediateTensors({"hidden_states": hidden_states})


class MptForCausalLM(nn.Module, SupportsPP):
    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__()
        self.config = config = vllm_config.model_config.hf_config
        self.quant_config = vllm_config.quant_config
        self.transformer = MptModel(
            vllm_config=vllm_config, prefix=maybe_prefix(prefix, "transformer")
        )
        self.lm_head = ParallelLMHead(
            config.vocab_size, config.d_model, prefix=maybe_prefix(prefix, "lm_head")
        )
        if config.tie_word_embeddings:
            self.lm_head = self.lm_head.tie_weights(self.transformer.wte)
        scale = config.logit_scale
        scale = config.d_model**-0.5 if scale == "inv_sqrt_d_model" else scale
        self.logits_processor = LogitsProcessor(config.vocab_size, scale=scale or 1.0)
        self.make_empty_intermediate_tensors = make_empty_intermediate_tensors_factory(
            ["hidden_states"], config.d_model
        )

    def embed_input_ids(self, input_ids: torch.Tensor) -> torch.Tensor:
        return self.transformer.wte(input_ids)

    def forward(
        self,
        input_ids: torch.Tensor | None,
        positions: torch.Tensor,
        intermediate_tensors: IntermediateTensors | None = None,
        inputs_embeds: torch.Tensor | None = None,
    ) -> torch.Tensor | IntermediateTensors:
        return self.transformer(input_ids, positions, intermediate_tensors, inputs_embeds)

    def compute_logits(self, hidden_states: torch.Tensor) -> torch.Tensor | None:
        return self.logits_processor(self.lm_head, hidden_states)

    def load_weights(self, weights: Iterable[tuple[str, torch.Tensor]]) -> set[str]:
        return AutoWeightsLoader(self).load_weights(weights)
