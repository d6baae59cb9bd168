"""The dashboard's queries and the alert rules, in a real Prometheus that scrapes the server."""

import pytest

from scripts.harness.server import wait_until
from scripts.harness.tiny import POISON
from tests.support.prometheus import needs_prometheus, prometheus, queries
from tests.support.replies import assert_fails

pytestmark = [pytest.mark.engine, needs_prometheus]


@pytest.fixture
def query(server, tmp_path):
    with prometheus(server, tmp_path) as query:
        yield query


def test_every_panel_and_rule_moves_when_its_fault_happens(server, query):
    rules, panels = queries(of_audits=False)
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
        assert [title for title, panel in panels.items() if not query(panel)] == []
    wait_until(lambda: server.http.get("/health_generate").status_code == 200)
