"""What passes as the right tokens, and what a drill's outcomes add up to."""

import dataclasses

import pytest

from vllm_safe_sampler.check.client import Model, Reply
from vllm_safe_sampler.check.reference import has_right_tokens, healthy_reply
from vllm_safe_sampler.check.results import Check, Outcome, Report


class CountingEngine:
    """After token n comes n + 1, with n + 2 close behind and n + 3 far behind."""

    def __init__(self, dtype):
        self.model = Model(dtype, False, vocab_size=100, max_model_len=100, block_size=16)

    def complete(self, prompt, max_tokens, logprobs):
        tokens = [prompt[-1] + 1 + step for step in range(max_tokens)]
        top = [{token: -0.6, token + 1: -0.85, token + 2: -4.0} for token in tokens]
        return Reply(200, "", tokens, prompt, top)


@pytest.mark.parametrize(
    ("dtype", "tokens", "banned", "is_right"),
    [
        ("float32", [1, 2, 3], [], True),
        ("float32", [1, 3, 4], [], False),
        ("bfloat16", [1, 3, 4], [], True),
        ("bfloat16", [1, 4, 5], [], False),
        ("bfloat16", [2, 3, 3], [], False),  # Tokens after a near tie are judged too.
        ("bfloat16", [0, 0, 0], [], False),
        ("bfloat16", [1, 2], [], False),
        ("float32", [2, 3, 4], [1], True),
        ("float32", [1, 2, 3], [1], False),
        ("float32", [3, 4, 5], [1], False),
    ],
)
def test_only_rounding_and_bans_excuse_another_token(dtype, tokens, banned, is_right):
    engine = CountingEngine(dtype)
    healthy = healthy_reply(engine, [0], 3)
    reply = dataclasses.replace(healthy, token_ids=tokens)
    assert has_right_tokens(engine, reply, healthy, banned) == is_right


@pytest.mark.parametrize(
    ("outcomes", "exit_code"),
    [
        (["held", "held"], 0),
        (["held", "broken"], 1),
        (["not planted", "broken"], 1),
        (["held", "not planted"], 2),
        ([], 2),
    ],
)
def test_a_fault_that_was_not_planted_is_no_pass(outcomes, exit_code):
    checks = [Check("name", "Fault", 0, "", "", Outcome(outcome)) for outcome in outcomes]
    assert Report("model", "0.36.0", "repair", "float32", 1, 1, [], checks).exit_code == exit_code
