"""The dashboard's queries and the alert rules, in a real Prometheus that scrapes the server."""

import contextlib
import json
import shutil
from pathlib import Path

import httpx
import pytest
import yaml

from scripts.harness.server import free_port, process_group, wait_until
from scripts.harness.tiny import POISON
from tests.support.replies import assert_fails

pytestmark = [
    pytest.mark.engine,
    pytest.mark.skipif(not shutil.which("prometheus"), reason="needs Prometheus"),
]

DOCS = Path(__file__).parents[3] / "docs"


@pytest.fixture
def query(server, tmp_path):
    job = {"job_name": "vllm", "static_configs": [{"targets": [server.url.split("/")[-1]]}]}
    config = {"global": {"scrape_interval": "300ms"}, "scrape_configs": [job]}
    (tmp_path / "prometheus.yml").write_text(yaml.safe_dump(config))
    address = f"127.0.0.1:{free_port()}"

    def query(expression):
        """Whether it gives a series above zero."""
        with contextlib.suppress(httpx.TransportError):
            url = f"http://{address}/api/v1/query"
            reply = httpx.get(url, params={"query": expression}, trust_env=False)
            if reply.status_code != 503:  # It is starting.
                results = reply.raise_for_status().json()["data"]["result"]
                return any(float(result["value"][1]) > 0 for result in results)
        return False

    files = "--config.file=prometheus.yml", "--storage.tsdb.path=data"
    with process_group(["prometheus", *files, f"--web.listen-address={address}"], cwd=tmp_path):
        wait_until(lambda: query("up"))
        yield query


def test_every_panel_and_rule_moves_when_its_fault_happens(server, query):
    panels = json.loads((DOCS / "dashboard.json").read_text())["panels"]
    groups = yaml.safe_load((DOCS / "alerts.yml").read_text())["groups"]
    rules = {rule["alert"]: rule["expr"] for group in groups for rule in group["rules"]}
    assert [name for name, rule in rules.items() if query(rule)] == ["SafeSamplerWeightFindings"]

    for _ in range(3):
        with server.fault("attention", steps=[1]):
            server.complete("hello", 3)
    with server.fault("head", rows=[9]):
        server.complete("hello", 3)
    with server.fault("head", rows="all"):
        assert_fails(server, 500, "invalid_logits", POISON)
        wait_until(lambda: query(rules["SafeSamplerCanaryFailing"]))
        assert [name for name, rule in rules.items() if not query(rule)] == []
        for panel in panels:
            (target,) = panel["targets"]
            expression = target["expr"].replace("$model", "tiny").replace("$__rate_interval", "5m")
            assert query(expression), panel["title"]
    wait_until(lambda: server.http.get("/health_generate").status_code == 200)
