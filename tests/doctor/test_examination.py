"""Each kind of fault, planted in a checkpoint and found on a real engine."""

import json
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import LlamaConfig

from tests.float16 import checkpoints as float16_checkpoints
from tests.models import checkpoints
from tests.patches.models import counting_model, make_tokenizer
from vllm_safe_sampler.doctor import probes

pytestmark = pytest.mark.engine


def edit(path, change):
    weights = load_file(path / "model.safetensors")
    change(weights)
    save_file(weights, path / "model.safetensors")


def test_a_healthy_model_has_transformers_peaks(doctor, tmp_path):
    checkpoint = checkpoints.mpt(tmp_path)
    code, report = doctor(tmp_path, "--dtype=float32", "--prompt", "Hello, my name is")
    assert (code, report["healthy"], report["cause"]) == (0, True, None)
    examined = report["examined"]
    lengths = {answer["probe"]: answer["prompt_length"] for answer in examined["answers"]}
    assert list(lengths) == ["prompt", "short", "code", "chat", *probes._RARE_TOKENS, "long"]
    assert lengths["long"] == 128 - 2

    peaks = []
    for module in checkpoint.model.transformer.blocks[1].modules():
        module.register_forward_hook(lambda _, args, output: peaks.append(output[0].abs().max()))
    prompts = [
        probe.body["prompt"] for probe in probes.built_in(checkpoint.tokenizer, 128, on_cpu=True)
    ]
    prompts.insert(0, checkpoint.tokenizer.encode("Hello, my name is"))
    for prompt, answer in zip(prompts, examined["answers"], strict=True):
        checkpoint.model(torch.tensor([prompt + answer["token_ids"][:-1]]))
    (layer,) = (layer for layer in examined["layers"] if layer["name"] == "transformer.blocks.1")
    assert layer["peak"] == pytest.approx(max(peaks).item(), rel=1e-3)


def test_the_command_finds_the_rank_and_rows_of_bad_weights(tmp_path):
    checkpoints.mpt(tmp_path)
    name = "transformer.blocks.1.ffn.up_proj"
    edit(tmp_path, lambda weights: weights[f"{name}.weight"][300:303].fill_(torch.nan))
    (tmp_path / "serve.yaml").write_text("tensor-parallel-size: 2\nport: 8001\n")
    command = [sys.executable, "-m", "vllm_safe_sampler.doctor", tmp_path, "--no-gpu"]
    result = subprocess.run(
        [*command, "--config", tmp_path / "serve.yaml"], capture_output=True, text=True, check=False
    )
    assert result.returncode == 1, result.stderr
    assert f"rank 1: {name}.weight: 384 NaN in rows 300-302" in result.stdout
    assert f"first NaN in {name} (rank 1, prompt position 0)" in result.stdout
    assert "rank 0" not in result.stdout
    assert result.stdout.splitlines()[-1].startswith("Fault. Replace the checkpoint")
    assert "Scanning the weights" in result.stderr
    assert "INFO" not in result.stdout + result.stderr


@pytest.fixture(scope="module")
def incomplete(doctor, tmp_path_factory):
    """A checkpoint that lacks weights, given a chat request and a server's template."""
    path = tmp_path_factory.mktemp("incomplete")
    checkpoints.internlm(path, bias=True)
    lost = "0.self_attn.o_proj.bias", "1.self_attn.k_proj.bias", "1.mlp.up_proj.weight"
    names = "model.norm.weight", *(f"model.layers.{name}" for name in lost)
    edit(path, lambda weights: [weights.pop(name) for name in names])
    chat = {"messages": [{"role": "user", "content": "Ann"}], "max_completion_tokens": 1}
    (path / "body.json").write_text(json.dumps(chat))
    return doctor(
        path,
        *("--request", path / "body.json"),
        *("--chat-template", "{{ greeting }}, {{ messages[0].content }}!"),
        *("--default-chat-template-kwargs", '{"greeting": "Hello"}'),
    )


def test_weights_that_the_config_expects_and_the_checkpoint_lacks(incomplete):
    code, report = incomplete
    assert (code, report["cause"]) == (1, "missing_weights")
    assert report["examined"]["missing_weights"] == [
        "model.layers.0.self_attn.o_proj.bias",
        "model.layers.1.mlp.gate_up_proj.weight.1",
        "model.layers.1.self_attn.qkv_proj.bias.k",
        "model.norm.weight",
    ]


def test_a_request_gets_the_servers_chat_template(incomplete):
    _, report = incomplete
    assert report["examined"]["answers"][0]["prompt_length"] == len("Hello, Ann!")


def test_a_weight_too_large_for_float16_under_policy_off(doctor, tmp_path):
    checkpoints.internlm(tmp_path)
    edit(tmp_path, lambda weights: weights["lm_head.weight"][7, :1].fill_(1e5))
    code, report = doctor(tmp_path, "--dtype=half", "--safe-sampler-policy=off")
    assert (code, report["cause"]) == (1, "weight_overflow")
    assert report["recommendation"].startswith("Serve with --dtype bfloat16")
    (weight,) = report["examined"]["bad_weights"]
    assert (weight["rows"], weight["rows_are_tokens"]) == ([[7, 7]], True)


def test_the_adapter_that_a_request_names(doctor, tiny_llama, tmp_path):
    checkpoints.internlm(
        tmp_path / "model", hidden_size=64, num_attention_heads=2, num_key_value_heads=2
    )
    adapter = tiny_llama.save_lora(tmp_path / "adapter", "nan")
    (tmp_path / "body.json").write_text(json.dumps({"model": "tuned", "prompt": ["Hi", "Ho"]}))
    options = "--enable-lora", f"--lora-modules=tuned={adapter}"
    code, report = doctor(tmp_path / "model", *options, "--request", tmp_path / "body.json")
    assert code == 1
    assert report["recommendation"].startswith("Replace the adapter 'tuned'")
    faulty = [
        answer["probe"] for answer in report["examined"]["answers"] if answer["first_bad_output"]
    ]
    assert faulty == ["request 1", "request 2", "adapter tuned"]


def test_a_fault_that_does_not_come_back(doctor, tmp_path, monkeypatch):
    from vllm.model_executor.layers.attention import Attention

    counting_model(LlamaConfig).save_pretrained(tmp_path)
    make_tokenizer().save_pretrained(tmp_path)
    stock, struck = Attention.forward, []

    def flaky(layer, query, *args, **kwargs):
        output = stock(layer, query, *args, **kwargs)
        if len(query) == 3 and "forward" in vars(layer) and not struck:
            struck.append(output[2].fill_(torch.nan))
        return output

    monkeypatch.setattr(Attention, "forward", flaky)
    code, report = doctor(tmp_path, "--prompt", "w1 w2 w3")
    assert (code, report["cause"]) == (1, "transient")
    answer = report["examined"]["answers"][0]
    assert answer["token_ids"] == [4, 5, 6, 7, 8]
    assert (answer["first_bad_output"]["module_type"], answer["healed"]) == ("Attention", True)


def test_an_overflow_that_safe_float16_cures(doctor, tmp_path):
    checkpoint = float16_checkpoints.overflowing("InternLM", tmp_path)
    ((prompt, tokens),) = float16_checkpoints.clear_answers(checkpoint, 1, length=5).items()
    code, report = doctor(tmp_path, "--dtype=float16", "--prompt", prompt)
    assert (code, report["cause"]) == (1, "overflow")
    assert report["recommendation"].startswith("Serve with --safe-float16")
    assert report["examined"]["answers"][0]["error"].startswith("invalid_logits")
    scaled = report["safe_float16"]["run"]
    assert scaled["answers"][0]["token_ids"] == tokens
    assert 1 < min(layer["headroom"] for layer in scaled["layers"]) < 64
