"""Xinference 4.1.0, through its transformers engine and batch scheduler."""

import asyncio
import os
from unittest import mock

import pytest
import torch
from transformers import LlamaConfig

from tests.patches.models import counting_model, make_tokenizer, words
from tests.patches.releases import Release

# The release is older than the libraries that it runs on here.
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

CRASH = "probability tensor contains either `inf`, `nan` or element < 0"


def load(folder, *, patched):
    xinference = Release("xinference-4.1.0", "xinference", folder, patched=patched)
    # The actor framework and the catalogue of models play no part in sampling.
    xinference.skip_init(".", "core", "model", "model/llm", "model/llm/transformers")
    xinference.replace("core.model", OutOfMemoryError=torch.OutOfMemoryError)
    xinference.replace("core.utils", parse_replica_model_uid=lambda uid: (uid, 0))
    xinference.replace("model.llm.llm_family", LLMFamilyV2=None, LLMSpecV1=None)
    with mock.patch.dict(os.environ, XINFERENCE_HOME=str(folder / "home")):
        xinference["model.llm.transformers.core"]
    return xinference


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    return load(tmp_path_factory.mktemp("xinference"), patched=False)


@pytest.fixture(scope="module")
def patched(tmp_path_factory):
    return load(tmp_path_factory.mktemp("xinference"), patched=True)


def save(model, folder):
    model.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save(counting_model(LlamaConfig), tmp_path_factory.mktemp("llama"))


def generate(xinference, path, prompts, dtype="float16", **config):
    """For each prompt: its words, its last choice, and its error's text."""
    spec = mock.Mock(model_format="pytorch", quantization="none", model_revision=None)
    unset = dict.fromkeys(
        ["stop_token_ids", "tool_parser", "reasoning_start_tag", "reasoning_end_tag"]
    )
    family = mock.Mock(model_specs=[spec], model_ability=["generate"], **unset)
    model = xinference["model.llm.transformers.core"].PytorchModel(
        "m", family, path, {"torch_dtype": dtype, "device": "cpu", "enable_thinking": True}
    )
    model.load()

    async def ask(prompt):
        choices, error = [], None
        try:
            reply = await model.generate(prompt, {"max_tokens": 40, **config})
            chunks = reply if config.get("stream") else once(reply)
            async for chunk in chunks:
                choices += chunk["choices"]
        except ValueError as raised:
            error = str(raised)
        return "".join(choice["text"] for choice in choices).split(), choices[-1:], error

    async def once(reply):
        yield reply

    async def ask_all():
        replies = await asyncio.gather(*map(ask, prompts))
        await model.stop_scheduler()
        return replies

    torch.manual_seed(0)
    return asyncio.run(ask_all())


def test_report_llama_in_float16(stock, patched, llama):
    prompts = ["w1 w2", "w80", "w150"]
    for text, _, error in generate(stock, llama, prompts, stream=True):
        assert text  # It fails mid-stream, and for everyone.
        assert CRASH in error

    before, (text, _, error), after = generate(patched, llama, prompts, stream=True)
    assert (before[0], before[2]) == (words(3, 43), None)
    assert (after[0], after[2]) == (words(151, 191), None)
    assert text == words(81, 97)
    assert error.startswith("invalid_logits")
    assert "position 20" in error
    assert "bfloat16" in error

    _, (text, _, error), _ = generate(patched, llama, prompts, "bfloat16", stream=True)
    assert (text, error) == (words(81, 121), None)


@pytest.mark.parametrize("dead_prompt", ["w100", "w97"])
@pytest.mark.parametrize(
    "config",
    [{}, {"temperature": 0}, {"stream": True, "stream_options": {"include_usage": True}}],
)
def test_a_dead_request_fails_alone(patched, llama, dead_prompt, config):
    (text, _, error), healthy = generate(patched, llama, [dead_prompt, "w1"], **config)
    assert (text, error.partition(":")[0]) == ([], "invalid_logits")
    assert (healthy[0], healthy[2]) == (words(2, 42), None)


@pytest.mark.parametrize("max_tokens", [1, 3])
def test_nan_after_a_requests_last_token_is_no_fault(stock, patched, llama, max_tokens):
    arguments = (llama, [f"w{100 - max_tokens}"])
    assert CRASH in generate(stock, *arguments, max_tokens=max_tokens)[0][2]
    [(text, _, error)] = generate(patched, *arguments, max_tokens=max_tokens)
    assert (text, error) == (words(101 - max_tokens, 101), None)


@pytest.mark.parametrize(
    "config",
    [
        {"temperature": 0},
        {"temperature": 1.0, "top_p": 1.0},
        {"temperature": 2.0, "top_p": 0.99, "top_k": 40, "repetition_penalty": 1.2},
    ],
)
def test_healthy_draws_are_unchanged(stock, patched, tmp_path, config):
    model = counting_model(LlamaConfig)
    model.model.layers[0].self_attn.v_proj.weight.data[0, 0] = 0
    model.lm_head.weight.data /= 8  # Flat enough for the draws to matter.
    arguments = (save(model, tmp_path), ["w1 w2", "w30"])
    expected = generate(stock, *arguments, **config)
    assert [error for _, _, error in expected] == [None, None]
    assert generate(patched, *arguments, **config) == expected


@pytest.mark.parametrize("stream", [False, True])
def test_a_damaged_request_is_repaired_and_told(patched, tmp_path, stream):
    model = counting_model(LlamaConfig)
    model.lm_head.weight.data[200] = torch.nan
    [(text, [choice], _)] = generate(patched, save(model, tmp_path), ["w1"], stream=stream)
    assert text == words(2, 42)
    assert choice["safe_sampler"] == {"repaired_steps": 40, "retries": 0}


def test_a_low_temperature_does_not_overflow(stock, patched, llama):
    assert CRASH in generate(stock, llama, ["w1"], temperature=1e-4)[0][2]
    assert generate(patched, llama, ["w1"], temperature=1e-4)[0][0] == words(2, 42)
