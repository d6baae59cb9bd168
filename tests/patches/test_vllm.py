"""vLLM 0.2.1.post1, through `LLM` and its two servers."""

import asyncio
import json
import logging
from unittest import mock

import pydantic
import pytest
import torch
from safetensors.torch import save_file
from transformers import LlamaConfig, MptConfig, MptForCausalLM

from tests.patches import old_vllm_on_cpu
from tests.patches.models import VOCAB, counting_model, make_tokenizer, plant_overflow, words
from tests.patches.releases import http_client

# The release is older than the libraries that it runs on here.
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

CRASH = "probability tensor contains either `inf`, `nan` or element < 0"
ENGINE = {"dtype": "float16", "swap_space": 0, "max_num_seqs": 16, "max_num_batched_tokens": 128}


@pytest.fixture(scope="module")
def releases(tmp_path_factory):
    both = [old_vllm_on_cpu.load(tmp_path_factory.mktemp("vllm"), patched=p) for p in (False, True)]
    with old_vllm_on_cpu.fake_gpu(*both):
        yield both


@pytest.fixture
def stock(releases):
    return releases[0]


@pytest.fixture
def patched(releases):
    return releases[1]


def save(model, folder, **config):
    weights = {name: weight.detach() for name, weight in model.named_parameters()}
    save_file(weights, folder / "model.safetensors")
    config = {**model.config.to_dict(), "architectures": [type(model).__name__], **config}
    (folder / "config.json").write_text(json.dumps(config))
    make_tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save(counting_model(LlamaConfig), tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def damaged_llama(tmp_path_factory):
    model = counting_model(LlamaConfig)
    model.lm_head.weight.data[200] = torch.nan
    return save(model, tmp_path_factory.mktemp("damaged"))


def generate(vllm, model, prompts, dtype="float16", **params):
    llm = vllm["entrypoints.llm"].LLM(model, **{**ENGINE, "dtype": dtype})
    params = vllm["sampling_params"].SamplingParams(**{"max_tokens": 8, **params})
    outputs = llm.generate(prompts, params, use_tqdm=False)
    blocks = llm.llm_engine.scheduler.block_manager
    assert blocks.get_num_free_gpu_blocks() == blocks.num_total_gpu_blocks
    return outputs


def draws(outputs):
    return [
        (
            request.prompt_logprobs,
            [(o.token_ids, o.logprobs, o.finish_reason) for o in request.outputs],
        )
        for request in outputs
    ]


def test_report_mpt(stock, patched, tmp_path):
    torch.manual_seed(0)
    model = MptForCausalLM(
        MptConfig(d_model=128, n_heads=2, n_layers=1, max_seq_len=128, vocab_size=VOCAB)
    )
    plant_overflow(model.transformer.wte.weight, model.transformer.blocks[0].attn.Wqkv.weight[256:])
    sizes = {"hidden_size": 128, "num_attention_heads": 2, "num_hidden_layers": 1}
    mpt = save(model, tmp_path, architectures=["MPTForCausalLM"], **sizes)
    prompts, params = ["w1 w2", "w100 w3", "w4 w5 w6", "w7"], {"temperature": 0.8, "top_p": 0.95}

    with pytest.raises(RuntimeError, match=CRASH):
        generate(stock, mpt, prompts, **params)

    outputs = [request.outputs[0] for request in generate(patched, mpt, prompts, **params)]
    assert [o.finish_reason for o in outputs] == ["length", "error", "length", "length"]
    assert outputs[1].token_ids == []
    assert outputs[1].stop_reason.startswith("invalid_logits")
    assert "float32 on a GPU that lacks it" in outputs[1].stop_reason

    cured = generate(patched, mpt, prompts, dtype="float32", **params)
    assert [request.outputs[0].finish_reason for request in cured] == ["length"] * 4


def test_report_internlm(stock, patched, tmp_path):
    model = counting_model(LlamaConfig)
    internlm = save(model, tmp_path, architectures=["InternLMForCausalLM"], bias=False)

    with pytest.raises(RuntimeError, match=CRASH) as caught:
        generate(stock, internlm, ["w1"])
    assert "profile_num_available_blocks" in [entry.name for entry in caught.traceback]

    [request] = generate(patched, internlm, ["w9 w3 w5"], "float32", temperature=0, logprobs=5)
    [output] = request.outputs
    expected = model(torch.tensor([[9, 3, 5, *output.token_ids]])).logits[0, 2:-1].log_softmax(-1)
    assert output.token_ids == expected.argmax(dim=-1).tolist()
    for found, row in zip(output.logprobs, expected, strict=True):
        assert list(found.values()) == pytest.approx(row[list(found)].tolist(), abs=1e-3)


def test_nan_in_the_profiling_run_is_a_warning(stock, patched, tmp_path, caplog):
    model = counting_model(LlamaConfig)
    model.model.embed_tokens.weight.data[0] = torch.nan  # The profiling run is all token 0.
    path = save(model, tmp_path)
    with pytest.raises(RuntimeError, match=CRASH):
        generate(stock, path, ["w1"])
    with mock.patch.object(logging.getLogger(patched.name), "propagate", True):
        assert generate(patched, path, ["w1"])[0].outputs[0].text.split() == words(2, 10)
    assert "In the memory profiling run, invalid_logits" in caplog.text


MODES = [
    {"temperature": 0},
    {"temperature": 0.8, "top_p": 0.95, "n": 2, "best_of": 3, "prompt_logprobs": 1},
    {"temperature": 0, "use_beam_search": True, "n": 2},
]


@pytest.mark.parametrize(
    "params", [*MODES, {"temperature": 7, "top_k": 50, "frequency_penalty": 1, "n": 2}]
)
def test_healthy_draws_are_unchanged(stock, patched, tmp_path, params):
    model = counting_model(LlamaConfig)
    model.model.layers[0].self_attn.v_proj.weight.data[0, 0] = 0
    arguments = (save(model, tmp_path), ["w1 w2", "w30"])
    expected = generate(stock, *arguments, logprobs=2, **params)
    assert draws(generate(patched, *arguments, logprobs=2, **params)) == draws(expected)


@pytest.mark.parametrize("params", MODES)
def test_a_dead_request_keeps_its_earlier_tokens_and_its_neighbours(stock, patched, llama, params):
    before, dead, after = generate(patched, llama, ["w1 w2", "w96 w97", "w30 w31"], **params)
    assert {output.finish_reason for output in dead.outputs} == {"error"}
    assert dead.outputs[0].token_ids == [98, 99, 100]
    assert "position 3" in dead.outputs[0].stop_reason
    assert before.outputs[0].text.split() == words(3, 11)
    assert after.outputs[0].text.split() == words(32, 40)


def test_stock_greedy_search_answers_with_token_0(stock, llama):
    [request] = generate(stock, llama, ["w98"], temperature=0, max_tokens=4)
    assert request.outputs[0].token_ids == [99, 100, 0, 0]


def test_prompt_logprobs_of_a_dead_prompt_do_not_leave(patched, llama):
    dead, healthy = generate(patched, llama, ["w1 w100 w2", "w1 w2"], prompt_logprobs=1)
    assert (dead.prompt_logprobs, dead.outputs[0].finish_reason) == (None, "error")
    assert healthy.outputs[0].finish_reason == "length"


def test_a_damaged_request_is_repaired_and_told(patched, damaged_llama):
    [output] = generate(patched, damaged_llama, ["w1"])[0].outputs
    assert output.text.split() == words(2, 10)
    assert output.safe_sampler == {"repaired_steps": 8, "retries": 0}


def test_the_temperature_cannot_crash_the_engine(stock, patched, llama):
    for temperature in (1e-4, float("nan")):
        with pytest.raises(RuntimeError, match=CRASH):
            generate(stock, llama, ["w1"], temperature=temperature)
    [cold] = generate(patched, llama, ["w1"], temperature=1e-4)[0].outputs
    assert (cold.text.split(), cold.safe_sampler) == (words(2, 10), None)
    [refused] = generate(patched, llama, ["w1"], temperature=float("nan"))[0].outputs
    assert refused.stop_reason.startswith("no_allowed_token")


ROUTES = {
    "/v1/completions": "entrypoints.openai.api_server",
    "/v1/chat/completions": "entrypoints.openai.api_server",
    "/generate": "entrypoints.api_server",
}


@pytest.fixture
def post(patched, monkeypatch):
    """Sends the prompts at once, and returns the replies."""
    # The release was written for pydantic 1, and takes chat templates from FastChat.
    monkeypatch.setattr(pydantic.BaseModel, "json", lambda self, **_: self.model_dump_json())
    chat_prompt = mock.AsyncMock(side_effect=lambda request: request.messages)

    async def send(model, route, prompts, stream):
        server = patched[ROUTES[route]]
        engine_args = server.AsyncEngineArgs(model, **ENGINE)
        server.engine = server.AsyncLLMEngine.from_engine_args(engine_args)
        server.served_model, server.max_model_len, server.tokenizer = "m", 128, make_tokenizer()
        server.get_gen_prompt = chat_prompt
        field = "messages" if "chat" in route else "prompt"
        body = {"max_tokens": 8, "stream": stream} | ({"model": "m"} if "v1" in route else {})
        async with http_client(server.app) as client:
            return await asyncio.gather(
                *(client.post(route, json=body | {field: p}) for p in prompts)
            )

    return lambda *args: asyncio.run(send(*args))


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("stream", [False, True])
def test_clients_see_the_error_and_the_repair(post, llama, damaged_llama, route, stream):
    dead, healthy = post(llama, route, ["w97", "w1"], stream)
    assert dead.status_code == (200 if stream else 500)
    last_event = dead.text.replace("\0", "\n").strip().splitlines()[-1].removeprefix("data: ")
    assert json.loads(last_event)["error"]["code"] == "invalid_logits"
    assert ("w100" in dead.text) == stream
    assert healthy.status_code == 200
    assert "w9" in healthy.text
    assert "safe_sampler" not in healthy.text

    [repaired] = post(damaged_llama, route, ["w1"], stream)
    assert '"safe_sampler":{"repaired_steps":8,"retries":0}' in repaired.text.replace(" ", "")
