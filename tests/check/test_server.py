"""Stopping a tree of processes, and reading why a server did not start."""

import signal
import sys

import psutil
import pytest

from scripts.harness.server import wait_until
from vllm_safe_sampler.check import server

STUBBORN_PARENT = """
import signal, subprocess, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
print(subprocess.Popen(["sleep", "60"], start_new_session=True).pid, flush=True)
time.sleep(60)
"""


def test_ctrl_c_ends_a_stubborn_server_and_a_child_outside_its_group(tmp_path, monkeypatch):
    monkeypatch.setattr(server, "STOP_SECONDS", 0.1)
    log = tmp_path / "log"
    with (
        pytest.raises(KeyboardInterrupt),
        server.process_tree([sys.executable, "-c", STUBBORN_PARENT], log) as process,
    ):
        wait_until(log.read_text)
        child = psutil.Process(int(log.read_text()))
        raise KeyboardInterrupt
    assert process.wait(5) == -signal.SIGKILL
    wait_until(lambda: not child.is_running() or child.status() == psutil.STATUS_ZOMBIE, 5)


@pytest.mark.parametrize(
    ("log", "exit_code", "cause"),
    [
        (
            "WARNING 01-01 [a.py:1] ImportError: optional\n"
            "(Worker pid=1) ERROR 01-01 [b.py:2] ValueError: no room for the KV cache\n"
            "RuntimeError: Engine core initialization failed. See root cause above.",
            1,
            "ValueError: no room for the KV cache",
        ),
        ("KeyError: 'inner'\nOSError: no such model", 1, "OSError: no such model"),
        (
            "pydantic_core.ValidationError: 1 validation error for ModelConfig\n  Too long",
            1,
            "ValidationError: 1 validation error for ModelConfig Too long",
        ),
        ("check.results.DrillError: name the MODEL to drill", 1, "name the MODEL to drill"),
        ("", -signal.SIGKILL, "it was killed, most likely for lack of memory"),
        ("INFO 01-01 Loading", 3, "it ended with exit code 3"),
    ],
)
def test_cause_of_death(log, exit_code, cause):
    assert server.cause_of_death(log, exit_code) == cause
