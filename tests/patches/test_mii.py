"""DeepSpeed-MII 0.3.3, through its generation thread, its gRPC handlers and its OpenAI server.

The ragged inference engine exists only for CUDA, so a transformers model stands in for it.
"""

import asyncio
import json
import threading
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from transformers import Qwen2Config

from tests.patches.models import counting_model, make_tokenizer, words
from tests.patches.releases import Release, absent_modules, http_client

# The release is older than the libraries that it runs on here.
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

LOST, DAMAGING = 50, 60


class Engine:
    """After "w50" the logits are all -inf, as in the report, and after "w60" one is NaN."""

    free_blocks = (100,)
    _config = SimpleNamespace(
        state_manager=SimpleNamespace(max_ragged_sequence_count=8, max_ragged_batch_size=8)
    )

    def __init__(self):
        self.model = counting_model(Qwen2Config).half()
        self.sequences = {}

    @torch.no_grad()
    def put(self, uids, tokens, do_checks):
        rows = []
        for uid, new in zip(uids, tokens, strict=True):
            sequence = self.sequences[uid] = self.sequences.get(uid, []) + new.tolist()
            rows.append(self.model(torch.tensor([sequence])).logits[0, -1])
            if sequence[-1] == LOST:
                rows[-1][:] = -torch.inf
            if sequence[-1] == DAMAGING:
                rows[-1][7] = torch.nan
        return torch.stack(rows)

    def flush(self, uid):
        del self.sequences[uid]

    def query(self, uid, num_tokens, max_blocks):
        return num_tokens, 0

    def get_remaining_block_capacity(self, uid):
        return 1


def load(folder, *, patched):
    mii = Release("deepspeed-mii-0.3.3", "mii", folder, patched=patched)
    mii.skip_init(".", "backend")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("DS_ACCELERATOR", "cpu")
        batching = mii["batching.ragged_batching"]
    # These serve the other ranks, which only run the model.
    batching.zmq = batching.time = mock.Mock()
    batching.get_accelerator = lambda: mock.Mock(current_device=lambda: 0)
    return mii


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    return load(tmp_path_factory.mktemp("mii"), patched=False)


@pytest.fixture(scope="module")
def patched(tmp_path_factory):
    return load(tmp_path_factory.mktemp("mii"), patched=True)


def make_pipeline(mii, kind):
    with mock.patch("torch.cuda.synchronize"):
        return getattr(mii["batching.ragged_batching"], kind)(
            inference_engine=Engine(),
            tokenizer=mii["modeling.tokenizers"].HFTokenizer(make_tokenizer()),
            model_config=mock.Mock(max_length=64, sync_debug=False, profile_model_time=False),
        )


def generate(mii, prompts, **params):
    pipeline = make_pipeline(mii, "MIIPipeline")
    responses = pipeline(prompts, **{"max_new_tokens": 6, **params})
    assert pipeline.inference_engine.sequences == {}
    return [(r.generated_text.split(), r.generated_length, r.finish_reason) for r in responses]


def ask(pipeline, *requests):
    """Queue the requests, then start the generation thread, so that they share a batch."""
    uids = [
        pipeline.put_request(text, {"max_new_tokens": 6, **params}) for text, params in requests
    ]
    pipeline.start()
    return uids


@contextmanager
def serving(mii):
    pipeline = make_pipeline(mii, "MIIAsyncPipeline")
    yield pipeline
    pipeline.shutdown()


def assert_the_thread_dies(mii, *requests):
    pipeline = make_pipeline(mii, "MIIAsyncPipeline")
    with mock.patch.object(threading, "excepthook") as excepthook:
        ask(pipeline, *requests)
        pipeline.thread.join(timeout=30)
    assert pipeline.result_queues[threading.get_ident()].empty()  # Every client waits for ever.
    return excepthook.call_args.args[0].exc_value


def answers(mii, *requests):
    with serving(mii) as pipeline:
        uids = ask(pipeline, *requests)
        responses = dict(pipeline.get_response() for _ in uids)
        assert pipeline.thread.is_alive()
    return [(responses[uid].generated_text.split(), responses[uid].finish_reason) for uid in uids]


def test_report_qwen(stock, patched, monkeypatch):
    # torch's default, which importing its compiler turns off for the whole process.
    monkeypatch.setattr("torch.distributions.Distribution._validate_args", True)
    requests = [("w1", {}), ("w48", {}), ("w10", {})]
    error = assert_the_thread_dies(stock, *requests)
    assert "Expected parameter logits" in str(error)
    assert "Categorical" in str(error)
    assert answers(patched, *requests) == [
        (words(2, 8), "length"),
        (["w49", "w50"], "invalid_logits"),
        (words(11, 17), "length"),
    ]


@pytest.mark.parametrize("params", [{"temperature": 1e-4}, {"temperature": 0.5}, {"top_k": 1000}])
def test_one_requests_parameters_cannot_kill_the_thread(stock, patched, params):
    # In turn: float16 overflows; a batch mixes set and unset; top_k exceeds the vocabulary.
    requests = [("w1", params), ("w10", params if params != {"temperature": 0.5} else {})]
    assert_the_thread_dies(stock, *requests)
    assert answers(patched, *requests) == [(words(2, 8), "length"), (words(11, 17), "length")]


@pytest.mark.parametrize(
    "params", [{}, {"do_sample": False}, {"temperature": 30.0, "top_p": 1.0, "top_k": 3}]
)
def test_healthy_draws_are_unchanged(stock, patched, params):
    prompts = ["w1 w2", "w110", "w130"]
    assert generate(patched, prompts, **params) == generate(stock, prompts, **params)


@pytest.mark.parametrize("params", [{}, {"do_sample": False}, {"ignore_eos": True}])
def test_damage_ends_a_request_too_since_no_reply_could_tell_of_a_repair(patched, params):
    assert generate(patched, ["w98", "w100", "w58"], **params) == [
        (["w99", "w100"], 2, "invalid_logits"),
        ([], 0, "invalid_logits"),
        (["w59", "w60"], 2, "invalid_logits"),
    ]


def test_the_unused_logits_of_a_prompts_first_chunk_are_no_fault(patched):
    assert generate(patched, [" ".join(words(43, 53))]) == [(words(53, 59), 6, "length")]


class Stub:
    """Calls the gRPC server's handlers as its channel would."""

    def __init__(self, service):
        self.service = service

    async def GeneratorReply(self, request):
        return self.service.GeneratorReply(request, None)

    async def GeneratorReplyStream(self, request):
        for reply in self.service.GeneratorReplyStream(request, None):
            yield reply


@pytest.mark.parametrize("route", ["/v1/completions", "/v1/chat/completions"])
@pytest.mark.parametrize("stream", [False, True])
def test_openai_clients_see_the_error_and_the_server_lives(patched, route, stream):
    with absent_modules({"fastchat.constants": {"ErrorCode": None}}):
        server = patched["entrypoints.openai_api_server"]

    async def post(text):
        body = {"model": "m", "prompt": text, "messages": [{"role": "user", "content": text}]}
        async with http_client(server.app) as client:
            return await client.post(route, json=body | {"max_tokens": 6, "stream": stream})

    with serving(patched) as pipeline:
        pipeline.start()
        stub = Stub(patched["grpc_related.modelresponse_server"].ModelResponse(pipeline))
        server.grpc, server.ModelResponseStub = mock.Mock(), lambda channel: stub
        server.app_settings, server.tokenizer = server.AppSettings(model_id="m"), make_tokenizer()
        dead, healthy = asyncio.run(post("w48")), asyncio.run(post("w1"))

    assert dead.status_code == (200 if stream else 500)
    *events, last = dead.text.strip().split("\n\n")
    assert json.loads(last.removeprefix("data: "))["error"]["code"] == "invalid_logits"
    assert not stream or "w50" in events[-1]
    assert healthy.status_code == 200
    assert "w7" in healthy.text
