"""`/health_generate` and the canary behind it."""

import re
import time

import pytest

from scripts.harness.server import wait_until
from tests.support.replies import assert_fails

pytestmark = pytest.mark.engine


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
