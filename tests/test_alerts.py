import shutil
import subprocess
from pathlib import Path

import pytest

TESTS = Path(__file__).parent


@pytest.mark.skipif(not shutil.which("promtool"), reason="needs promtool, from Prometheus")
def test_rules_page_on_server_faults_only_and_open_tickets_for_the_rest():
    subprocess.run(["promtool", "check", "rules", TESTS.parent / "docs/alerts.yml"], check=True)
    subprocess.run(["promtool", "test", "rules", TESTS / "alerts_test.yml"], check=True)
