"""A failed request ends like any other: in its stream, in vLLM's metrics and in its traces."""

import re

import openai
import pytest

from scripts.harness.server import wait_until
from scripts.harness.tiny import EOS, POISON
from tests.support.replies import assert_fails
from vllm_safe_sampler import __version__

pytestmark = pytest.mark.engine

FINISHED = "vllm:request_success_total"
CORRUPTED = "vllm:corrupted_requests_total"


def test_counters_exist_before_any_fault(server):
    labels = r'\{engine="0",[^}]*model_name="tiny"[^}]*\}'
    for name in "faults_total", "retries_total", "errors_total", "repairs_total", "canary_failing":
        assert re.search(rf"\nsafe_sampler_{name}{labels} 0.0\n", server.first_metrics)
    assert server.metric("safe_sampler_info", version=__version__, policy="repair") == 1


@pytest.mark.parametrize(
    "holds_back", [{"stream_interval": 8}, {"stop": ["a long stop string"]}, {"n": 2}], ids=str
)
def test_text_that_was_held_back_arrives_before_the_error(server, tiny_llama, holds_back):
    # The grammar forces the poisonous token sixth, so the seventh row is dead.
    grammar = {"regex": f"01234{POISON}56789"}
    stream = server.complete(
        "hi", 12, stream=True, temperature=1, structured_outputs=grammar, **holds_back
    )
    choices = []
    with pytest.raises(openai.APIError, match=r"invalid_logits: .*output position 6"):
        choices.extend(chunk.choices[0] for chunk in stream)
    assert not any(choice.finish_reason for choice in choices)
    by_index = [[choice for choice in choices if choice.index == index] for index in (0, 1)]
    assert f"01234{POISON}" in ["".join(choice.text for choice in own) for own in by_index]
    tokens = [[token for choice in own for token in choice.token_ids] for own in by_index]
    assert tiny_llama.encode(f"01234{POISON}") in tokens


@pytest.mark.parametrize(
    ("status", "prompt", "params"),
    [(500, "hi" + POISON, {}), (400, "hi!", {"allowed_token_ids": [EOS], "min_tokens": 1})],
)
@pytest.mark.cpu_only("LoRA in float32")
def test_a_failed_request_is_counted_traced_and_releases_its_adapter(
    server, status, prompt, params
):
    name = f"fails-with-{status}"
    with (
        server.metric_grows(1, FINISHED, finished_reason="error"),
        server.metric_grows(3, "vllm:prompt_tokens_total"),
    ):
        assert_fails(server, status, "position", prompt, model="lora-0", request_id=name, **params)
    wait_until(lambda: any(name in traced for traced in server.traced_ids))
    server.complete("so that the gauge is written again", 1)
    newest = max(server.samples("vllm:lora_requests_info"), key=lambda sample: sample.value)
    assert newest.labels["running_lora_adapters"] == ""


def test_canaries_stay_out_of_vllms_request_metrics(server):
    with (
        server.metric_grows(1, FINISHED),
        server.metric_grows(0, "vllm:generation_tokens_total"),
        server.metric_grows(5, "vllm:prompt_tokens_total"),
        server.metric_grows(1, "vllm:time_to_first_token_seconds_count"),
    ):
        with server.fault("head", rows="all"):
            assert_fails(server, 500, "invalid_logits", "hello")
            wait_until(lambda: server.http.get("/health_generate").status_code == 503)
        wait_until(lambda: server.http.get("/health_generate").status_code == 200)


def test_only_a_request_whose_nan_stayed_is_corrupted(server):
    with server.metric_grows(0, CORRUPTED), server.fault("attention", steps=[2]) as struck:
        server.complete("hello")
        assert_fails(server, 400, "no_allowed", "hi", allowed_token_ids=[EOS], min_tokens=1)
    assert struck
    with server.metric_grows(2, CORRUPTED), server.fault("head", rows=[9]):
        server.complete("hello")
        assert_fails(server, 500, "invalid_logits", POISON)
