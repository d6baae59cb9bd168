"""The doctor's part in the Xinference and BLOOM crash reports."""

import json
import re

import pytest
import torch
from transformers import BloomConfig, BloomForCausalLM, LlamaConfig

from tests.patches.models import EOS, OVERFLOWING, VOCAB, counting_model, make_tokenizer, words

pytestmark = pytest.mark.engine


def save(model, path):
    model.save_pretrained(path)
    make_tokenizer().save_pretrained(path)
    return path


def test_report_float16_overflows_mid_stream_and_bfloat16_cures_it(doctor, tmp_path):
    model = counting_model(LlamaConfig)
    path, body = save(model, tmp_path / "model"), tmp_path / "body.json"
    chat = {"messages": [{"role": "user", "content": "w96 w97"}], "stream": True, "max_tokens": 6}
    body.write_text(json.dumps({"model": "llama-2-chat", "temperature": 0.7, **chat}))
    assert model.half()(torch.tensor([[OVERFLOWING]])).logits.isnan().all()

    code, report = doctor(path, "--dtype=float16", "--request", body, "--against", "BF16")

    assert (code, report["cause"]) == (1, "overflow")
    assert report["recommendation"].startswith("Serve with --dtype bfloat16")
    assert re.search(
        r"--safe-float16 is not enough: with it, model.layers.0.self_attn.\w+ is still not finite",
        report["recommendation"],
    )
    request, *built_in = report["examined"]["answers"]
    assert request["token_ids"] == [98, 99, 100]
    assert request["error"].startswith("invalid_logits")
    first = request["first_bad_output"]
    assert first["module"].startswith("model.layers.0.self_attn.")
    assert (first["position"], first["has_inf"], first["has_nan"]) == (4, True, False)
    assert [answer["first_bad_output"] for answer in built_in] == [None] * 9
    assert report["reference"]["answers"][0]["token_ids"] == list(range(98, 104))
    assert [pair["parts_at"] for pair in report["comparisons"]] == [3] + [None] * 9
    (layer,) = (
        layer for layer in report["reference"]["layers"] if layer["name"] == "model.layers.0"
    )
    assert layer["peak"] > 65_504


@torch.no_grad()
def counting_bloom():
    torch.manual_seed(0)
    sizes = {"vocab_size": VOCAB, "hidden_size": 64, "n_layer": 1, "n_head": 2}
    model = BloomForCausalLM(BloomConfig(**sizes, eos_token_id=EOS, seq_length=128)).eval()
    embedding, mlp = model.transformer.word_embeddings.weight, model.transformer.h[0].mlp
    embedding.normal_()[:, 0] = 0
    embedding[:, 1:] -= embedding[:, 1:].mean(dim=1, keepdim=True)
    embedding[OVERFLOWING, 0] = 8
    embedding.copy_(torch.nn.functional.layer_norm(embedding, (64,)))
    # Neuron i fires for token i alone, and writes token i + 1.
    mlp.dense_h_to_4h.weight.copy_(embedding)
    mlp.dense_h_to_4h.bias.fill_(-48)
    mlp.dense_4h_to_h.weight.copy_(embedding.roll(-1, dims=0).T / 4)
    mlp.dense_4h_to_h.weight[0, EOS] = 500  # An outlier, as large models have them.
    return model


@torch.no_grad()
def spoil_as_int8(model):
    """One scale for a whole tensor lets its outlier flatten the rest; another scale is corrupt."""
    weight = model.transformer.h[0].mlp.dense_4h_to_h.weight
    step = weight.abs().max() / 127
    weight.copy_((weight / step).round() * step)
    model.transformer.h[0].self_attention.query_key_value.weight[64, 0] = 30_000
    return model


def test_report_quantised_bloom_loops_on_short_prompts_and_fails_on_long_ones(doctor, tmp_path):
    original = save(counting_bloom(), tmp_path / "bloom")
    quantised = save(spoil_as_int8(counting_bloom()), tmp_path / "bloom-int8")
    long_prompt = " ".join(words(40, 110))

    options = "--dtype=float16", "--prompt", long_prompt, "--against", original
    code, report = doctor(quantised, *options, new_tokens=24)

    assert code == 1
    assert report["recommendation"].startswith(f"Serve {original} instead")
    first = report["examined"]["answers"][0]["first_bad_output"]
    assert (first["module"], first["position"]) == (
        "transformer.h.0.self_attention.query_key_value",
        OVERFLOWING - 40,
    )
    (short,) = (pair for pair in report["comparisons"] if pair["probe"] == "short")
    assert (short["loops"], short["reference_loops"], short["near_tie"]) == (True, False, False)
    assert (short["parts_at"], short["reference_token"].strip()) == (0, "w1")
