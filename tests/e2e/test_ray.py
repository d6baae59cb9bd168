"""Several ranks on a real Ray cluster. Its nodes lack the package, and say policy `off`."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import openai
import pytest

from scripts.harness.server import WITH_FAULTS, free_port, serve, wait_until
from scripts.harness.tiny import POISON
from tests.support.ray_cluster import ray_cluster  # noqa: F401
from tests.support.replies import RETRIED

pytestmark = pytest.mark.engine

ON_RAY = (*WITH_FAULTS, "--distributed-executor-backend=ray", "--async-scheduling")


@pytest.fixture
def cluster(request):
    return request.getfixturevalue("ray_cluster")


def assert_heals(server, tiny_llama, rank):
    with server.fault("attention", steps=[2], rank=rank):
        choice = server.complete("hello hello", 10)
    assert choice.token_ids == tiny_llama.greedy("hello hello", 10)
    assert choice.model_extra["safe_sampler"] == RETRIED
    origin = [line for line in server.log.splitlines() if "first not finite" in line][-1]
    assert re.findall(r"rank (\d) \(", origin) == [str(rank)]


def test_tensor_parallel_with_speculation(cluster, tiny_llama, drafter):
    drafts = {**drafter, "num_speculative_tokens": 2}
    args = (*ON_RAY, "-tp=2", "--speculative-config", json.dumps(drafts))
    with serve(tiny_llama.path, *args, env=cluster) as server:
        assert "safe sampler active on 2/2 workers, policy repair" in server.log
        assert_heals(server, tiny_llama, rank=1)
        dead_shard = server.fault("head", rows="all", rank=1)
        with dead_shard, pytest.raises(openai.InternalServerError, match="invalid_logits"):
            server.complete("hello")


def test_pipeline_parallel(cluster, tiny_llama):
    with serve(tiny_llama.path, *ON_RAY, "-pp=2", env=cluster) as server:
        assert "safe sampler active on 2/2 workers" in server.log
        for rank in 0, 1:
            assert_heals(server, tiny_llama, rank)
        with pytest.raises(openai.InternalServerError, match="invalid_logits"):
            server.complete(POISON)
        # Only the first stage has the embeddings, and the fault's line repeats its finding.
        assert any("ended" in it and "rank 0, the model" in it for it in server.log.splitlines())


def test_data_parallel_with_two_api_servers(cluster, tiny_llama):
    args = (
        *WITH_FAULTS,
        "--safe-sampler-audit=1",
        "-dp=2",
        "--data-parallel-backend=ray",
        "--api-server-count=2",
    )
    with serve(tiny_llama.path, *args, "--safe-sampler-policy=strict", env=cluster) as server:

        def post(rank, prompt):
            # A new connection each time, so that both API servers get some.
            headers = {"X-data-parallel-rank": str(rank), "Connection": "close"}
            body = {"prompt": prompt, "max_tokens": 1, "allowed_token_ids": [0], "min_tokens": 1}
            return server.http.post("/v1/completions", json=body, headers=headers)

        def readiness():
            return server.http.get("/health_generate", headers={"Connection": "close"})

        wait_until(lambda: server.log.count("Application startup complete") == 2, 120)
        # Each API server takes some of an engine's audits, and their counts add up.
        for i in range(4):
            headers = {"X-data-parallel-rank": str(i % 2), "Connection": "close"}
            server.http.post(
                "/v1/completions", json={"prompt": "hi", "max_tokens": 2}, headers=headers
            )

        def matches(engine):
            server.http.get("/metrics", headers={"Connection": "close"})
            return server.metric("safe_sampler_audits_total", outcome="match", engine=engine)

        wait_until(lambda: [matches("0"), matches("1")] == [2, 2], 60)
        assert [post(i % 2, "hi").status_code for i in range(10)] == [400] * 10
        for engine in "01":
            labels = {"error": "no_allowed_token", "engine": engine}
            assert server.metric("safe_sampler_errors_total", **labels) == 5
        # Damage is fatal only if `strict` has reached the engine.
        with server.fault("head", rows=[3], engine=1):
            assert [post(rank, "hi").status_code for rank in (0, 1)] == [400, 500]
            wait_until(lambda: readiness().status_code == 503)
            assert [readiness().json()["engine_ranks"] for _ in range(6)] == [[1]] * 6
        wait_until(lambda: readiness().status_code == 200)


def test_trainers_build_engines_inside_their_own_actors(cluster, tiny_llama, tmp_path):
    script = Path(__file__).with_name("trainer.py")
    run = subprocess.run(
        [sys.executable, script, tiny_llama.path, str(free_port())],
        env={**os.environ, **cluster},
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert run.returncode == 0, run.stdout[-5000:] + run.stderr[-5000:]
    results = json.loads((tmp_path / "results.json").read_text())
    expected = {"tokens": tiny_llama.greedy("hello", 6), "mark": RETRIED, "failed": [1]}
    assert results == [expected] * 3
    assert "active on 2/2 workers, policy strict" in run.stdout + run.stderr
