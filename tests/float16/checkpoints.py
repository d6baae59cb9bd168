"""A tiny random checkpoint of each family, with ordinary activations or with too large ones."""

import functools
import re
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import save_file

from scripts.harness.offline import generate
from scripts.harness.tiny import EOS, VOCAB_SIZE
from tests.models import checkpoints

FLOAT16_MAX = 65_504
TEXT = "Scale me, and nothing changes."
SIZES = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 128,
}
TOKENS = {"bos_token_id": None, "pad_token_id": None, "eos_token_id": EOS}
# In transformers' names: what writes to the residual stream, and the up projections.
_OVERFLOWING = re.compile(
    r"\.(o_proj|out_proj|dense|\w*up_proj|dense_h_to_4h|down_proj|dense_4h_to_h"
    r"|post_self_attn_layernorm|post_mlp_layernorm|post_feedforward_layernorm)$"
)


def from_config(model_type, path, sizes=SIZES, **options):
    config = transformers.AutoConfig.for_model(model_type, **sizes | TOKENS | options)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    config.architectures = [type(model).__name__]
    return checkpoints.Checkpoint(path, config.to_dict(), model)


def _family(model_type, **options):
    return functools.partial(from_config, model_type, **options)


FAMILIES = {
    "Llama": _family("llama", attention_bias=True, mlp_bias=True),
    "Mistral": _family("mistral"),
    "Qwen2": _family("qwen2", tie_word_embeddings=True),
    "Qwen3": _family("qwen3"),
    "Gemma2": _family("gemma2", attention_bias=True),
    "Gemma3": _family("gemma3_text"),
    "GLM-4": _family("glm4"),
    "MPT": checkpoints.mpt,
    "InternLM": functools.partial(checkpoints.internlm, bias=True),
    "BLOOM": _family(
        "bloom", sizes={"vocab_size": VOCAB_SIZE, "hidden_size": 64, "n_layer": 2, "n_head": 2}
    ),
}


def peak(checkpoint, module, of_input=False):
    """The largest magnitude that it puts out, or takes in, for `TEXT` in float32."""
    seen = []
    with module.register_forward_hook(
        lambda _, args, out: seen.append(args[0] if of_input else out)
    ):
        checkpoint.model(torch.tensor([checkpoint.tokenizer.encode(TEXT)]))
    return seen[0].abs().max().item()


def multiply(module, factor):
    for weight in module.parameters():
        weight.mul_(factor)


def save(checkpoint):
    weights = dict(checkpoint.model.named_parameters())
    assert max(weight.abs().max() for weight in weights.values()) < FLOAT16_MAX
    save_file(weights, Path(checkpoint.path, "model.safetensors"))
    return checkpoint


def overflowing(family, path, **options):
    """Each up projection overflows float16, as does each block's result before and after a norm."""
    checkpoint = FAMILIES[family](path, **options)
    for name, module in checkpoint.model.named_modules():
        is_gemmas_post_norm = "Gemma" in family and name.endswith("post_attention_layernorm")
        if _OVERFLOWING.search(name) or is_gemmas_post_norm:
            if name.endswith("gate_up_proj"):  # Or their product would be 65,504².
                module.weight.chunk(2)[0].mul_(1e-5)
            for _ in range(2):  # Gemma's norms add 1 to their weight, so the first try is off.
                multiply(module, 1.3 * FLOAT16_MAX / peak(checkpoint, module))
    return save(checkpoint)


def clear_answers(checkpoint, count, length=6):
    """Prompts and transformers' greedy tokens, without a tie so near that rounding decides it."""
    answers = {}
    for size in range(len(TEXT), 0, -1):
        prompt, tokens, gaps = TEXT[:size], [], []
        for _ in range(length):
            best = checkpoint.logprobs(prompt, [*tokens, EOS])[-1].topk(2)
            tokens.append(int(best.indices[0]))
            gaps.append(best.values[0] - best.values[1])
        if min(gaps) > 0.05 and EOS not in tokens:
            answers[prompt] = tokens
        if len(answers) == count:
            return answers
    raise AssertionError("every prompt has a near tie")


def check(llm, checkpoint, count=2, length=6, **request):
    """transformers' float32 tokens, and its logprobs up to float16's rounding."""
    answers = clear_answers(checkpoint, count, length)
    outputs = generate(llm, list(answers), length, logprobs=0, **request)
    for (prompt, tokens), output in zip(answers.items(), outputs, strict=True):
        assert list(output.token_ids) == tokens, output.stop_reason
        served = [step[token].logprob for token, step in zip(tokens, output.logprobs, strict=True)]
        expected = checkpoint.logprobs(prompt, tokens).amax(-1).tolist()
        assert served == pytest.approx(expected, abs=0.03)
