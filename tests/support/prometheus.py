"""A real Prometheus that scrapes a server, and the queries that the docs give it."""

import contextlib
import json
import shutil
from pathlib import Path

import httpx
import pytest
import yaml

from scripts.harness.server import free_port, process_group, wait_until

DOCS = Path(__file__).parents[2] / "docs"
needs_prometheus = pytest.mark.skipif(not shutil.which("prometheus"), reason="needs Prometheus")


def queries(of_audits):
    """The alert rules and the dashboard's panels, by name."""
    groups = yaml.safe_load((DOCS / "alerts.yml").read_text())["groups"]
    rules = {rule["alert"]: rule["expr"] for group in groups for rule in group["rules"]}
    panels = {
        panel["title"]: target["expr"].replace("$model", "tiny").replace("$__rate_interval", "5m")
        for panel in json.loads((DOCS / "dashboard.json").read_text())["panels"]
        for target in panel["targets"]
    }
    return [
        {name: query for name, query in found.items() if ("audit" in query) == of_audits}
        for found in (rules, panels)
    ]


@contextlib.contextmanager
def prometheus(server, tmp_path):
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
