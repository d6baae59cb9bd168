import re
import shutil
import subprocess
from pathlib import Path

import pytest
from prometheus_client import generate_latest

TESTS = Path(__file__).parent
RULES = TESTS.parent / "docs/alerts.yml"


@pytest.mark.skipif(not shutil.which("promtool"), reason="needs promtool, from Prometheus")
def test_rules_page_on_server_faults_only():
    subprocess.run(["promtool", "check", "rules", RULES], check=True)
    subprocess.run(["promtool", "test", "rules", TESTS / "alerts_test.yml"], check=True)


def test_rules_use_series_that_exist():
    import vllm_safe_sampler.frontend.metrics  # noqa: F401

    series = re.findall(r"safe_sampler_\w+(?:\{.*?\})?", RULES.read_text())
    assert len(series) == 2
    assert all(f"\n{it} " in generate_latest().decode() for it in series)
