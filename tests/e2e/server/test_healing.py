"""One-off faults are recomputed, and lasting damage is repaired."""

import math

import pytest

from tests.support.replies import LONG, RETRIED, assert_fails, mark

pytestmark = pytest.mark.engine


@pytest.mark.parametrize(
    "params",
    [
        {"logprobs": 1},
        {"temperature": 0.9, "top_p": 0.9, "seed": 3, "repetition_penalty": 1.3, "logprobs": 1},
        {"structured_outputs": {"regex": "[a-m]{5}[0-9]{9}"}, "logprobs": 1},
        pytest.param(
            {"model": "lora-0", "logprobs": 1}, marks=pytest.mark.cpu_only("LoRA in float32")
        ),
    ],
    ids=["greedy", "seeded", "grammar", "lora"],
)
def test_one_off_fault_leaves_a_stream_unchanged(server, params):
    twin = server.complete("hello", 8, **params)
    with server.fault("attention", steps=[3]):
        choices = [it.choices[0] for it in server.complete("hello", 8, stream=True, **params)]
    assert [token for it in choices for token in it.token_ids] == twin.token_ids
    logprobs = [value for it in choices for value in it.logprobs.token_logprobs]
    assert logprobs == pytest.approx(twin.logprobs.token_logprobs, abs=1e-3)
    assert mark(choices[-1]) == RETRIED


@pytest.mark.parametrize("chunk", [0, 1])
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


def test_only_the_choice_that_was_hit_is_marked(server):
    with server.fault("attention", steps=[2]) as struck:
        reply = server.openai.completions.create(
            model="tiny", prompt=["a", "b", "c"], max_tokens=6, temperature=0
        )
    hit = int(struck[0].split("-")[2])
    assert [mark(it) for it in reply.choices] == [RETRIED if i == hit else None for i in range(3)]


def test_poison_does_not_reach_later_requests_with_the_same_prefix(server, tiny_llama):
    with server.fault("attention", steps=[0]):
        server.complete(LONG + "a")
    later = server.complete(LONG + "b")
    assert (later.token_ids, mark(later)) == (tiny_llama.greedy(LONG + "b", 6), None)


def test_one_off_damage_is_recomputed_and_not_repaired(server, tiny_llama):
    expected = tiny_llama.greedy("hello", 6)
    with server.fault("logit", step=2, token=expected[2]):
        choice = server.complete("hello")
    assert (choice.token_ids, mark(choice)) == (expected, RETRIED)


def test_lasting_damage_is_repaired_and_told(server, tiny_llama):
    damaged = tiny_llama.greedy("hello", 2)
    before = server.metric("safe_sampler_repairs_total")
    with server.fault("head", rows=damaged):
        choice = server.complete("hello", logprobs=3, prompt_logprobs=1)
    assert choice.token_ids == tiny_llama.greedy("hello", 6, banned=damaged)
    assert all(math.isfinite(it) for row in choice.logprobs.top_logprobs for it in row.values())
    assert mark(choice) == {"repaired_steps": 4 + 6, "retries": 1}
    assert server.metric("safe_sampler_repairs_total") == before + 10


def test_overflow_is_dead(server, tiny_llama):
    with server.fault("logit", step=1, token=9, value="inf"):
        choice = server.complete("hello")
    assert (choice.token_ids, mark(choice)) == (tiny_llama.greedy("hello", 6), RETRIED)


def test_retries_are_bounded(server):
    # Each retry gets one token further before the next fault.
    with server.fault("attention", steps=list(range(1, 40, 3))):
        assert_fails(server, 500, "invalid_logits: .*no retries left", "hello", 30)
