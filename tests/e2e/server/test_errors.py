"""Faults that last, and requests that cannot be served."""

from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from scripts.harness.server import wait_until
from scripts.harness.tiny import EOS, POISON, VOCAB_SIZE
from tests.support.releases import needs_processors
from tests.support.replies import LONG, assert_fails, mark

pytestmark = pytest.mark.engine


def test_healthy_replies_are_right_and_unmarked(server, tiny_llama):
    choice = server.complete(LONG, logprobs=0)
    tokens = tiny_llama.greedy(LONG, 6)
    assert choice.token_ids == tokens
    expected = tiny_llama.logprobs(tiny_llama.encode(LONG) + tokens[:-1])[-6:].amax(-1)
    assert choice.logprobs.token_logprobs == pytest.approx(expected.tolist(), abs=1e-3)
    assert "safe_sampler" not in choice.model_extra
    assert "safe sampler active on 1/1 workers, policy repair" in server.log


@needs_processors
def test_infinity_from_a_processor_forces_its_token(server):
    choice = server.complete("hi", 2, vllm_xargs={"fill": "inf", "start": 7, "stop": 8})
    assert (choice.token_ids, mark(choice)) == ([7, 7], None)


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
        pytest.param(
            {"vllm_xargs": {"fill": "-inf", "start": 0, "stop": VOCAB_SIZE}},
            "logits processors",
            marks=needs_processors,
        ),
    ],
    ids=["min_tokens", "bad_words", "grammar", "processor"],
)
@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.8, "top_k": 5}], ids=str)
def test_impossible_constraints_are_named(server, params, names, sampling):
    error = assert_fails(server, 400, f"no_allowed_token: .*{names}", "hi", **params, **sampling)
    assert error.response.headers["x-should-retry"] == "false"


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


def test_stream_keeps_good_tokens_and_ends_with_an_error(server, tiny_llama):
    # The grammar forces the poisonous token third, so the fourth row is dead.
    stream = server.complete("hi", stream=True, structured_outputs={"regex": f"01{POISON}2345"})
    tokens = []
    with pytest.raises(openai.APIError, match=r"invalid_logits: .*output position 3"):
        for chunk in stream:
            tokens += chunk.choices[0].token_ids
    assert tokens == tiny_llama.encode(f"01{POISON}")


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


def test_damage_that_leaves_no_allowed_token_is_the_models_fault(server):
    with server.fault("head", rows=[9]):
        assert_fails(server, 500, "invalid_logits", "hello", allowed_token_ids=[9])


def test_a_grammar_does_not_hide_a_dead_shard(server):
    with server.fault("head", rows=list(range(1024, 2048))):
        assert_fails(server, 500, "invalid_logits", "hi", structured_outputs={"regex": "[0-9]"})
    wait_until(lambda: server.http.get("/health_generate").status_code == 200)


@pytest.mark.cpu_only("LoRA in float32")
def test_bad_adapter_fails_alone_and_is_named_in_the_log_only(server, tiny_llama):
    error = assert_fails(server, 500, "invalid_logits", "hello", model="lora-nan")
    assert "lora" not in error.message
    assert server.complete("hello", model="lora-0").token_ids == tiny_llama.greedy("hello", 6)
    assert "non-finite weights on rank 0, adapter 'lora-nan'" in server.log


@needs_processors
def test_a_processor_that_raises_for_one_request_ends_that_request_alone(server, tiny_llama):
    penalised = {"repetition_penalty": 1.5, "logit_bias": {"5": 2}}
    expected = server.complete("hello", 12, **penalised).token_ids
    with ThreadPoolExecutor(4) as pool:
        healthy = [pool.submit(server.complete, "hello", 12, **penalised) for _ in range(3)]
        error = assert_fails(
            server, 400, "invalid_parameters: .*extra_args", LONG, vllm_xargs={"fill": "text"}
        )
    assert error.response.headers["x-should-retry"] == "false"
    assert [reply.result().token_ids for reply in healthy] == [expected] * 3
