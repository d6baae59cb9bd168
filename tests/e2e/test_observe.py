"""Policy `observe` counts and logs, and every reply is stock's."""

import pytest

import vllm_safe_sampler
from scripts.harness.offline import engine, fault, generate
from scripts.harness.server import WITH_FAULTS, serve, wait_until
from scripts.harness.tiny import EOS, POISON
from tests.support.releases import is_since
from tests.support.replies import LONG, mark

pytestmark = pytest.mark.engine


def meet_every_fault(llm):
    def ask(prompt, **params):
        (output,) = generate(llm, prompt, 3, ignore_eos=True, logprobs=1, **params)
        assert getattr(output, "safe_sampler", None) is None
        return repr((output.token_ids, output.finish_reason, output.logprobs))  # NaN != NaN.

    replies = [ask("hello", temperature=0.8, top_p=0.9, seed=1), ask("hi" + POISON)]
    replies.append(ask("hi", allowed_token_ids=[65], bad_words=["a"]))
    with fault(llm, "head", rows=[9]):
        replies.append(ask("hello"))
    with fault(llm, "attention", steps=[0]):
        replies.append(ask(LONG + "a"))
    return [*replies, ask(LONG + "b")]  # From the poisoned prefix cache.


def test_replies_are_stocks_and_each_fault_is_counted(tiny_llama):
    with engine(tiny_llama.path, "off") as llm:
        stock = meet_every_fault(llm)
    with engine(tiny_llama.path, "observe") as llm:
        assert meet_every_fault(llm) == stock
        counts = vllm_safe_sampler.stats(llm)
    assert counts["faults"] == {"damaged": 1, "dead": 3, "empty": 1}
    assert {name: n for name, n in counts["retries"].items() if n} == {"observed": 4}
    assert {name: n for name, n in counts["errors"].items() if n} == {"no_allowed_token": 1}
    assert counts["repairs"] == 3


def test_a_server_logs_and_changes_no_reply_and_no_health_route(tiny_llama):
    with serve(tiny_llama.path, *WITH_FAULTS, "--safe-sampler-policy=Observe") as server:
        with server.fault("head", rows="all"):
            choice = server.complete("hello", 3, ignore_eos=True)
            assert (choice.token_ids, mark(choice)) == ([0, 0, 0], None)
            assert server.metric("safe_sampler_faults_total", kind="dead") == 1
            assert server.metric("safe_sampler_weight_findings") == 2
            assert server.is_alive()
            readiness = server.http.get("/health_generate").status_code
            assert readiness == (200 if is_since("0.35") else 404)
        assert "dead row at output position 0, would be recomputed" in server.log
        assert server.metric("safe_sampler_info", policy="observe") == 1

        body = {"prompt": "hi", "allowed_token_ids": list(range(EOS, 1200))}
        assert server.http.post("/v1/completions", json=body).status_code == 500
        wait_until(lambda: "a request would be refused: allowed_token_ids" in server.log)
