"""The contract, over HTTP. Every fault test also runs under policy `off`, and must fail there."""

import functools
import json
import math
import re
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest

from tests.support.server import OUR_COMMAND, VLLM_COMMAND, WITH_FAULTS, serve, wait_until
from tests.support.tiny import EOS, POISON, VOCAB_SIZE

pytestmark = pytest.mark.engine

RETRIED = {"repaired_steps": 0, "retries": 1}
LONG = "This prompt is long enough to take several chunks of prefill. "


@pytest.fixture(scope="module", params=["repair", "off"])
def running(request, tiny_llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    adapters = {name: tiny_llama.save_lora(folder / name, name) for name in ("0", "nan")}
    config = folder / "config.yaml"
    config.write_text("max-num-batched-tokens: 32\nenable-lora: true\nmax-logprobs: 5000\n")
    args = [
        *WITH_FAULTS,
        *("--config", str(config)),
        "--async-scheduling",
        '--weight-transfer-config={"backend": "in_place"}',
        "--logits-processors=planted_faults:SetLogits",
        *("--lora-modules", *(f"lora-{name}={path}" for name, path in adapters.items())),
    ]
    # The entry point protects plain `vllm serve`. The flag takes any letter case.
    command = VLLM_COMMAND if request.param == "repair" else OUR_COMMAND
    args += ["--safe-sampler-policy", " OFF"] if request.param == "off" else []
    env = {"VLLM_ENABLE_RESPONSES_API_STORE": "1"}
    with serve(tiny_llama.path, *args, command=command, env=env) as server:
        server.is_stock = request.param == "off"
        yield server


@pytest.fixture
def server(running):
    running.http.post("/reset_prefix_cache").raise_for_status()
    start = len(running.log)
    yield running
    print(running.log[start:])  # Shown if the test fails.


def stock_fails(test):
    @functools.wraps(test)
    def checked(server, **fixtures):
        if not server.is_stock:
            return test(server, **fixtures)
        with pytest.raises((AssertionError, pytest.fail.Exception, openai.APIError)):
            test(server, **fixtures)

    return checked


def mark(choice):
    return choice.model_extra.get("safe_sampler")


def assert_fails(server, status, text, *args, **params):
    with pytest.raises(openai.APIStatusError, match=text) as caught:
        server.complete(*args, **params)
    assert caught.value.status_code == status
    return caught.value


def test_healthy_replies_are_right_and_unmarked(server, tiny_llama):
    choice = server.complete(LONG, logprobs=0)
    tokens = tiny_llama.greedy(LONG, 6)
    assert choice.token_ids == tokens
    expected = tiny_llama.logprobs(tiny_llama.encode(LONG) + tokens[:-1])[-6:].amax(-1)
    assert choice.logprobs.token_logprobs == pytest.approx(expected.tolist(), abs=1e-3)
    assert "safe_sampler" not in choice.model_extra
    assert ("safe sampler active on 1/1 workers, policy repair" in server.log) != server.is_stock


def test_infinity_from_a_processor_forces_its_token(server):
    choice = server.complete("hi", 2, vllm_xargs={"fill": "inf", "start": 7, "stop": 8})
    assert (choice.token_ids, mark(choice)) == ([7, 7], None)


@stock_fails
def test_counters_exist_before_any_fault(server):
    assert server.metric("safe_sampler_faults_total") == 0
    assert server.metric("safe_sampler_retries_total", outcome="healed") == 0
    assert server.metric("safe_sampler_canary_failing") == 0
    assert server.metric("vllm:request_success_total") == 2  # So no canary has run.


@pytest.mark.parametrize(
    "params",
    [
        {},
        {"logprobs": 2},
        {"temperature": 0.7, "top_p": 0.9, "n": 2},
        {"prompt_logprobs": 1},
        {"structured_outputs": {"choice": ["yes", "no"]}},
        {"vllm_xargs": {"fill": "inf", "start": 7, "stop": 8}},
        {"use_beam_search": True, "n": 2},
    ],
    ids=str,
)
@stock_fails
def test_nan_prompt_ends_with_its_named_error(server, params):
    error = assert_fails(server, 500, "invalid_logits: .* position", POISON + LONG, **params)
    assert error.response.headers["x-should-retry"] == "false"
    assert LONG.strip() not in server.log


@pytest.mark.parametrize(
    ("params", "names"),
    [
        ({"allowed_token_ids": [EOS], "min_tokens": 2}, "allowed_token_ids and min_tokens"),
        ({"allowed_token_ids": [65], "bad_words": ["a"]}, "allowed_token_ids and bad_words"),
        ({"allowed_token_ids": [65], "structured_outputs": {"regex": "[0-9]+"}}, "structured_out"),
        ({"vllm_xargs": {"fill": "-inf", "start": 0, "stop": VOCAB_SIZE}}, "logits processors"),
    ],
    ids=["min_tokens", "bad_words", "grammar", "processor"],
)
@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.8, "top_k": 5}], ids=str)
@stock_fails
def test_impossible_constraints_are_named(server, params, names, sampling):
    error = assert_fails(server, 400, f"no_allowed_token: .*{names}", "hi", **params, **sampling)
    assert error.response.headers["x-should-retry"] == "false"


@stock_fails
def test_neighbours_keep_their_tokens(server, tiny_llama):
    prompts = ["one", "two", LONG]
    with ThreadPoolExecutor(5) as pool:
        healthy = [pool.submit(server.complete, prompt, 12) for prompt in prompts]
        dead = pool.submit(assert_fails, server, 500, "invalid_logits", "one" + POISON)
        empty = pool.submit(
            assert_fails, server, 400, "no_allowed", "two", allowed_token_ids=[EOS], min_tokens=1
        )
    dead.result(), empty.result()
    assert [it.result().token_ids for it in healthy] == [tiny_llama.greedy(p, 12) for p in prompts]


def route_bodies(text):
    chat = {"messages": [{"role": "user", "content": text}], "max_tokens": 3}
    tokens = [ord(character) - 32 for character in text]
    return {
        "/v1/completions": {"prompt": text, "max_tokens": 3},
        "/v1/chat/completions": chat,
        "/v1/messages": chat,
        "/v1/responses": {"input": text, "max_output_tokens": 3},
        "/inference/v1/generate": {"token_ids": tokens, "sampling_params": {"max_tokens": 3}},
        "/v1/chat/completions/batch": {**chat, "messages": [chat["messages"]]},
        "/generative_scoring": {"query": text, "items": ["a"], "label_token_ids": [5, 6]},
    }


ROUTES = [(route, False) for route in route_bodies("")]
ROUTES += [(route, True) for route in list(route_bodies(""))[:5]]


def post(server, route, stream, text):
    body = {"model": "tiny", **route_bodies(text)[route], **({"stream": True} if stream else {})}
    try:
        reply = server.http.post(route, json=body)
    except httpx.RemoteProtocolError:
        pytest.fail("the stream broke off")
    events = [line[6:] for line in reply.text.split("\n") if line.startswith("data: {")]
    return reply, [json.loads(it) for it in events] if stream else [reply.json()]


@pytest.mark.parametrize(("route", "stream"), ROUTES)
@stock_fails
def test_every_route_names_the_error(server, route, stream):
    reply, documents = post(server, route, stream, "hi" + POISON)
    assert "invalid_logits: " in json.dumps(documents[-1])
    assert "error" in documents[-1] or documents[-1]["type"] == "error"
    assert reply.status_code == (200 if stream else 500)
    assert stream or reply.headers["x-should-retry"] == "false"


@pytest.mark.parametrize(("route", "stream"), ROUTES)
@stock_fails
def test_every_route_tells_of_a_retry(server, route, stream):
    with server.fault("attention", steps=[0]):
        reply, documents = post(server, route, stream, "hi")
    assert reply.status_code == 200
    last = documents[-1]
    assert (last.get("choices") or [last.get("response", last)])[0].get("safe_sampler") == RETRIED


@stock_fails
def test_background_response_fails_rather_than_hangs(server):
    responses = server.openai.responses
    started = responses.create(model="tiny", input=POISON, max_output_tokens=2, background=True)
    wait_until(lambda: responses.retrieve(started.id).status != "queued")
    response = responses.retrieve(started.id)
    assert response.status == "failed"
    assert response.error.message.startswith("invalid_logits")
    time.sleep(1.5)  # For the canary that it has started.
    with server.fault("attention", steps=[0]):
        healed = responses.create(model="tiny", input="hi", max_output_tokens=2, background=True)
        wait_until(lambda: responses.retrieve(healed.id).status != "queued")
    assert mark(responses.retrieve(healed.id)) == RETRIED


@stock_fails
def test_stream_keeps_good_tokens_and_ends_with_an_error(server, tiny_llama):
    # The grammar forces the poisonous token third, so the fourth row is dead.
    stream = server.complete("hi", stream=True, structured_outputs={"regex": f"01{POISON}2345"})
    tokens = []
    with pytest.raises(openai.APIError, match=r"invalid_logits: .*output position 3"):
        for chunk in stream:
            tokens += chunk.choices[0].token_ids
    assert tokens == tiny_llama.encode(f"01{POISON}")


@stock_fails
def test_empty_row_in_a_chat_stream_is_a_bad_request(server):
    constraints = {"allowed_token_ids": [EOS], "min_tokens": 1}
    stream = server.openai.chat.completions.create(
        model="tiny",
        messages=[{"role": "user", "content": "hi"}],
        stream=True,
        extra_body=constraints,
    )
    with pytest.raises(openai.APIError, match="no_allowed_token") as caught:
        list(stream)
    assert (caught.value.body["code"], caught.value.body["type"]) == (400, "BadRequestError")


@pytest.mark.parametrize(
    "params",
    [
        {"logprobs": 1},
        {"temperature": 0.9, "top_p": 0.9, "seed": 3, "repetition_penalty": 1.3, "logprobs": 1},
        {"structured_outputs": {"regex": "[a-m]{5}[0-9]{9}"}, "logprobs": 1},
        {"model": "lora-0", "logprobs": 1},
    ],
    ids=["greedy", "seeded", "grammar", "lora"],
)
@stock_fails
def test_one_off_fault_leaves_a_stream_unchanged(server, params):
    twin = server.complete("hello", 8, **params)
    with server.fault("attention", steps=[3]):
        choices = [it.choices[0] for it in server.complete("hello", 8, stream=True, **params)]
    assert [token for it in choices for token in it.token_ids] == twin.token_ids
    logprobs = [value for it in choices for value in it.logprobs.token_logprobs]
    assert logprobs == pytest.approx(twin.logprobs.token_logprobs, abs=1e-3)
    assert mark(choices[-1]) == RETRIED


@pytest.mark.parametrize("chunk", [0, 1])
@stock_fails
def test_prompt_logprobs_survive_a_one_off_fault(server, tiny_llama, chunk):
    with server.fault("attention", steps=[chunk]):
        choice = server.complete(LONG, 1, prompt_logprobs=0)
    tokens = tiny_llama.encode(LONG)
    expected = tiny_llama.logprobs(tokens)[range(len(tokens) - 1), tokens[1:]]
    scores = [
        row[str(token)]["logprob"]
        for row, token in zip(choice.prompt_logprobs[1:], tokens[1:], strict=True)
    ]
    assert scores == pytest.approx(expected.tolist(), abs=1e-3)
    assert mark(choice) == RETRIED


@stock_fails
def test_only_the_choice_that_was_hit_is_marked(server):
    with server.fault("attention", steps=[2]) as struck:
        reply = server.openai.completions.create(
            model="tiny", prompt=["a", "b", "c"], max_tokens=6, temperature=0
        )
    hit = int(struck[0].split("-")[2])
    assert [mark(it) for it in reply.choices] == [RETRIED if i == hit else None for i in range(3)]


@stock_fails
def test_poison_does_not_reach_later_requests_with_the_same_prefix(server, tiny_llama):
    with server.fault("attention", steps=[0]):
        server.complete(LONG + "a")
    later = server.complete(LONG + "b")
    assert (later.token_ids, mark(later)) == (tiny_llama.greedy(LONG + "b", 6), None)


@stock_fails
def test_one_off_damage_is_recomputed_and_not_repaired(server, tiny_llama):
    expected = tiny_llama.greedy("hello", 6)
    with server.fault("logit", step=2, token=expected[2]):
        choice = server.complete("hello")
    assert (choice.token_ids, mark(choice)) == (expected, RETRIED)


@stock_fails
def test_lasting_damage_is_repaired_and_told(server, tiny_llama):
    damaged = tiny_llama.greedy("hello", 2)
    before = server.metric("safe_sampler_repairs_total")
    with server.fault("head", rows=damaged):
        choice = server.complete("hello", logprobs=3, prompt_logprobs=1)
    assert choice.token_ids == tiny_llama.greedy("hello", 6, banned=damaged)
    assert all(math.isfinite(it) for row in choice.logprobs.top_logprobs for it in row.values())
    assert mark(choice) == {"repaired_steps": 4 + 6, "retries": 1}
    assert server.metric("safe_sampler_repairs_total") == before + 10


@stock_fails
def test_damage_that_leaves_no_allowed_token_is_the_models_fault(server):
    with server.fault("head", rows=[9]):
        assert_fails(server, 500, "invalid_logits", "hello", allowed_token_ids=[9])


@stock_fails
def test_a_grammar_does_not_hide_a_dead_shard(server):
    with server.fault("head", rows=list(range(1024, 2048))):
        assert_fails(server, 500, "invalid_logits", "hi", structured_outputs={"regex": "[0-9]"})
    wait_until(lambda: server.http.get("/health_generate").status_code == 200)


@stock_fails
def test_overflow_is_dead(server, tiny_llama):
    with server.fault("logit", step=1, token=9, value="inf"):
        choice = server.complete("hello")
    assert (choice.token_ids, mark(choice)) == (tiny_llama.greedy("hello", 6), RETRIED)


@stock_fails
def test_retries_are_bounded(server):
    # Each retry gets one token further before the next fault.
    with server.fault("attention", steps=list(range(1, 40, 3))):
        assert_fails(server, 500, "invalid_logits: .*no retries left", "hello", 30)


@stock_fails
def test_bad_adapter_fails_alone_and_is_named_in_the_log_only(server, tiny_llama):
    error = assert_fails(server, 500, "invalid_logits", "hello", model="lora-nan")
    assert "lora" not in error.message
    assert server.complete("hello", model="lora-0").token_ids == tiny_llama.greedy("hello", 6)
    assert "non-finite weights on rank 0, adapter 'lora-nan'" in server.log


@stock_fails
def test_broken_replica_turns_unready_and_recovers_by_itself(server):
    def readiness():
        return server.http.get("/health_generate")

    assert readiness().status_code == 200  # For all the bad prompts so far.
    with server.fault("head", rows="all"):
        assert_fails(server, 500, "invalid_logits", "hello")
        wait_until(lambda: readiness().status_code == 503)
        assert readiness().json()["reason"] == "invalid_logits"
        assert server.is_alive()
        assert server.metric("safe_sampler_canary_failing") == 1
        error = assert_fails(server, 500, "invalid_logits", "hello")
        assert "x-should-retry" not in error.response.headers
    wait_until(lambda: readiness().status_code == 200)
    assert server.metric("safe_sampler_canary_failing") == 0


@stock_fails
def test_faults_during_a_weight_update_start_no_canary(server):
    def dead_rows():
        return server.metric("safe_sampler_faults_total", kind="dead")

    time.sleep(3.5)  # For the last canary to end.
    before = dead_rows()
    server.http.post("/start_weight_update").raise_for_status()
    with server.fault("head", rows="all"):
        assert_fails(server, 500, "invalid_logits", "hello")
        time.sleep(1)
        assert dead_rows() == before + 1
        server.http.post("/finish_weight_update").raise_for_status()
    assert re.search(r"non-finite weights on rank 0, the model: lm_head.* 0-2047", server.log)


@pytest.mark.parametrize("stream", [False, True])
@stock_fails
def test_overflowing_penalty_is_refused(server, stream):
    params = {"repetition_penalty": 1e39, "allowed_token_ids": [72], "stream": stream}
    assert_fails(server, 400, "repetition_penalty", "hello", **params)


# Last, because stock's engine does not survive it.
@stock_fails
def test_oversized_allow_list_is_refused(server):
    assert_fails(server, 400, "allowed_token_ids", "hi", allowed_token_ids=list(range(1200)))
    assert server.is_alive()
