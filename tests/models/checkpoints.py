"""Tiny random MPT and InternLM checkpoints, laid out like the published ones."""

import json

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM, MptConfig, MptForCausalLM
from transformers.models.mpt.modeling_mpt import build_mpt_alibi_tensor

from scripts.harness.offline import generate
from scripts.harness.tiny import EOS, VOCAB_SIZE, save_tokenizer

PROMPTS = ["Hello, my name is", "A prompt that is longer than two blocks of the KV cache."]

# The keys and values of mosaicml/mpt-7b, but for the sizes.
MPT_7B = {
    "architectures": ["MPTForCausalLM"],
    "attn_config": {
        "alibi": True,
        "alibi_bias_max": 8,
        "attn_impl": "torch",
        "attn_pdrop": 0,
        "attn_type": "multihead_attention",
        "attn_uses_sequence_id": False,
        "clip_qkv": None,
        "prefix_lm": False,
        "qk_ln": False,
        "softmax_scale": None,
    },
    "auto_map": {
        "AutoConfig": "configuration_mpt.MPTConfig",
        "AutoModelForCausalLM": "modeling_mpt.MPTForCausalLM",
    },
    "d_model": 128,
    "emb_pdrop": 0,
    "embedding_fraction": 1.0,
    "expansion_ratio": 4,
    "init_config": {"name": "kaiming_normal_", "init_gain": 0, "init_std": 0.02},
    "init_device": "cpu",
    "learned_pos_emb": True,
    "logit_scale": None,
    "max_seq_len": 128,
    "model_type": "mpt",
    "n_heads": 4,
    "n_layers": 2,
    "no_bias": True,
    "norm_type": "low_precision_layernorm",
    "resid_pdrop": 0,
    "tokenizer_name": "EleutherAI/gpt-neox-20b",
    "torch_dtype": "bfloat16",
    "transformers_version": "4.28.1",
    "use_cache": False,
    "verbose": 0,
    "vocab_size": VOCAB_SIZE,
}
EVERY_MPT_OPTION = {
    "attn_config": {
        **MPT_7B["attn_config"],
        "alibi_bias_max": 16,
        "attn_pdrop": 0.0,
        "clip_qkv": 2,
        "qk_ln": True,
        "softmax_scale": 0.25,
    },
    "d_model": 192,
    "expansion_ratio": 2,
    "logit_scale": "inv_sqrt_d_model",
    "n_heads": 6,
    "no_bias": False,
    "tie_word_embeddings": False,
}
# Those of internlm/internlm-20b, but for the sizes.
INTERNLM_20B = {
    "architectures": ["InternLMForCausalLM"],
    "auto_map": {
        "AutoConfig": "configuration_internlm.InternLMConfig",
        "AutoModelForCausalLM": "modeling_internlm.InternLMForCausalLM",
    },
    "bias": False,
    "bos_token_id": 1,
    "eos_token_id": EOS,
    "hidden_act": "silu",
    "hidden_size": 128,
    "initializer_range": 0.02,
    "intermediate_size": 96,
    "max_position_embeddings": 128,
    "model_type": "internlm",
    "num_attention_heads": 4,
    "num_hidden_layers": 2,
    "num_key_value_heads": 4,
    "pad_token_id": 2,
    "pretraining_tp": 1,
    "rms_norm_eps": 1e-06,
    "rotary": {"base": 10000, "type": "dynamic"},
    "tie_word_embeddings": False,
    "torch_dtype": "bfloat16",
    "transformers_version": "4.33.1",
    "use_cache": True,
    "vocab_size": VOCAB_SIZE,
}


class Checkpoint:
    """A folder for vLLM, and the transformers model whose answers it must give."""

    def __init__(self, path, config, model):
        self.path, self.model = str(path), model.eval().requires_grad_(False)
        self.tokenizer = save_tokenizer(path)
        generator = torch.Generator().manual_seed(0)
        for name, weight in model.named_parameters():
            is_gain = weight.dim() == 1 and name.endswith("weight")
            weight.normal_(float(is_gain), 0.15, generator=generator)
        weights = {
            name.replace("Wqkv.linear", "Wqkv")
            .replace("Wqkv.q_", "q_")
            .replace("Wqkv.k_", "k_"): it
            for name, it in model.named_parameters()
        }
        save_file(weights, path / "model.safetensors")
        (path / "config.json").write_text(json.dumps(config))

    def logprobs(self, prompt, token_ids):
        """Row i is the distribution that `token_ids[i]` was drawn from."""
        tokens = torch.tensor([self.tokenizer.encode(prompt) + list(token_ids[:-1])])
        return self.model(tokens).logits[0, -len(token_ids) :].log_softmax(-1)

    def check(self, prompt, token_ids, logprobs):
        expected = self.logprobs(prompt, token_ids)
        assert list(token_ids) == expected.argmax(-1).tolist()
        assert logprobs == pytest.approx(expected.amax(-1).tolist(), abs=1e-3)

    def check_engine(self, llm):
        outputs = generate(llm, PROMPTS, logprobs=0, ignore_eos=True)
        for prompt, output in zip(PROMPTS, outputs, strict=True):
            steps = zip(output.token_ids, output.logprobs, strict=True)
            self.check(prompt, output.token_ids, [step[token].logprob for token, step in steps])


class NormalisedQKV(nn.Module):
    """`qk_ln` as MosaicML defines it: after clipping, one norm over all heads."""

    def __init__(self, linear, clip, bias):
        super().__init__()
        self.linear, self.clip = linear, clip
        self.q_ln, self.k_ln = (nn.LayerNorm(linear.in_features, bias=bias) for _ in "qk")

    def forward(self, hidden_states):
        query, key, value = self.linear(hidden_states).clamp(-self.clip, self.clip).chunk(3, -1)
        return torch.cat([self.q_ln(query), self.k_ln(key), value], -1)


def mpt(path, **changes):
    """transformers' MPT, with the options that it reads but ignores put in by hand."""
    config = MPT_7B | changes
    attention, width = config["attn_config"], config["d_model"]
    clip = attention["clip_qkv"] and float(attention["clip_qkv"])
    same = ("d_model", "n_heads", "n_layers", "max_seq_len", "vocab_size", "tie_word_embeddings")
    model = MptForCausalLM(
        MptConfig(
            **{name: config[name] for name in same if name in config},
            attn_config={"clip_qkv": clip, "softmax_scale": attention["softmax_scale"]},
        )
    )
    model.transformer.build_mpt_alibi_tensor = lambda heads, length, device: build_mpt_alibi_tensor(
        heads, length, attention["alibi_bias_max"]
    )
    for block in model.transformer.blocks:
        inner = config["expansion_ratio"] * width
        block.ffn.up_proj = nn.Linear(width, inner, bias=False)
        block.ffn.down_proj = nn.Linear(inner, width, bias=False)
    if not config["no_bias"]:
        for layer in model.transformer.modules():
            if isinstance(layer, nn.Linear | nn.LayerNorm):
                layer.bias = nn.Parameter(torch.empty(len(layer.weight)))
    if attention["qk_ln"]:
        for block in model.transformer.blocks:
            block.attn.Wqkv = NormalisedQKV(block.attn.Wqkv, clip, not config["no_bias"])
            block.attn.clip_qkv = None
    if config["logit_scale"]:
        model.lm_head.register_forward_hook(lambda _, args, logits: logits * width**-0.5)
    return Checkpoint(path, config, model)


def internlm(path, without=(), **changes):
    """transformers has no InternLM; its Llama has the same layers under the same names."""
    config = INTERNLM_20B | changes
    same = {name: value for name, value in config.items() if hasattr(LlamaConfig, name)}
    del same["model_type"], same["torch_dtype"]
    rope = {"rope_type": "dynamic", "factor": 1.0, "rope_theta": float(config["rotary"]["base"])}
    model = LlamaForCausalLM(
        LlamaConfig(**same, attention_bias=config["bias"], rope_parameters=rope)
    )
    return Checkpoint(path, {k: v for k, v in config.items() if k not in without}, model)
