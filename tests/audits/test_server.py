"""Audits behind HTTP, on two pipeline stages of two ranks each, and as Prometheus shows them."""

import pytest

from scripts.harness.audit_trial import KINDS, WITH_BLOCK_FAULTS, audited
from scripts.harness.server import serve, wait_until
from tests.audits.inside import TEXT
from tests.support.prometheus import needs_prometheus, prometheus, queries

pytestmark = pytest.mark.engine


@pytest.fixture(scope="module")
def server(tiny_llama):
    options = "--safe-sampler-audit=100%", "-pp=2", "-tp=2", *WITH_BLOCK_FAULTS
    with serve(tiny_llama.path, *options) as server, server.fault("blocks"):
        assert audited(server, [body(TEXT[::-1])]) == {"match": 1}
        yield server


def body(prompt, **more):
    return {"prompt": prompt, "max_tokens": 6, "temperature": 0, **more}


def test_a_client_sees_nothing_of_it_and_neither_do_vllms_metrics(server, tiny_llama):
    with (
        server.metric_grows(1, "vllm:request_success_total"),
        server.metric_grows(len(TEXT), "vllm:prompt_tokens_total"),
        server.metric_grows(6, "vllm:generation_tokens_total"),
        server.metric_grows(1, "safe_sampler_audit_gap_count"),
    ):
        before = server.metric("safe_sampler_audits_total")
        choice = server.complete(TEXT)
        wait_until(lambda: server.metric("safe_sampler_audits_total") > before)
    assert (choice.token_ids, choice.logprobs) == (tiny_llama.greedy(TEXT, 6), None)
    assert "safe_sampler" not in choice.model_dump_json()


def test_a_request_that_a_stop_string_ends_is_audited(server, tiny_llama):
    stop = tiny_llama.tokenizer.decode(tiny_llama.greedy("hello", 3)[-1])
    assert audited(server, [body("hello", stop=stop, max_tokens=50, stream=True)]) == {"match": 1}


@needs_prometheus
def test_a_mismatch_raises_the_alert_and_leaves_the_server_ready(server, tmp_path):
    rules, panels = queries(of_audits=True)
    with prometheus(server, tmp_path) as query:
        assert [query(rule) for rule in rules.values()] == [False]
        spoiled = [body(TEXT, request_id=f"block-{kind}", cache_salt=kind) for kind in KINDS]
        assert audited(server, spoiled) == {"mismatch": len(KINDS)}
        wait_until(lambda: all(map(query, [*rules.values(), *panels.values()])))
    assert len(panels) == 2
    assert server.http.get("/health_generate").status_code == 200
    assert server.log.count("audit mismatch from output position 1") == len(KINDS)
    assert "fills two blocks" not in server.log
