"""Runs one command of a part until it ends or its time is up, and judges what it printed."""

import contextlib
import os
import re
import shlex
import signal
import subprocess
import tempfile
import threading
import time
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path

from vllm_safe_sampler.check.server import STOP_SECONDS, process_tree

_SECONDS_TO_SUM_UP = 10
MAX_SECONDS_TO_STOP = _SECONDS_TO_SUM_UP + STOP_SECONDS
_LOG_TAIL = 20_000


class Outcome(StrEnum):
    PASSED = "passed"
    FAILED = "FAILED"
    RAN_NOTHING = "RAN NOTHING"
    TIMED_OUT = "TIMED OUT"
    INTERRUPTED = "INTERRUPTED"
    NOT_RUN = "NOT RUN"


@dataclass(frozen=True)
class Step:
    name: str
    arguments: list[str]
    # What a run that did its work prints. pytest exits with 0 even if it skipped every test.
    summary: str
    variables: dict[str, str] = field(default_factory=dict)

    @property
    def command(self) -> str:
        return shlex.join([*assignments(self.variables), *self.arguments])


@dataclass(frozen=True)
class Result:
    step: Step
    outcome: Outcome
    seconds: float = 0
    summary: str = ""
    output: str = ""


def assignments(variables: dict[str, str]) -> list[str]:
    return ["env", *(f"{name}={value}" for name, value in variables.items())]


def run(step: Step, deadline: float, interrupted: threading.Event) -> Result:
    start = time.monotonic()
    if start >= deadline or interrupted.is_set():
        return Result(step, Outcome.NOT_RUN)
    with tempfile.TemporaryDirectory() as scratch:
        output_file = Path(scratch, "output")
        command = [*assignments(step.variables | {"TMPDIR": scratch}), *step.arguments]
        with process_tree(command, output_file) as process:
            while process.poll() is None and time.monotonic() < deadline:
                if interrupted.wait(0.1):
                    break
            exit_code, seconds = process.poll(), time.monotonic() - start
            # Now, since a step that is stopped deletes its servers' logs.
            logs = "" if exit_code == 0 else _server_logs(Path(scratch))
            if exit_code is None:
                _ask_to_sum_up(process)
        output = output_file.read_text(errors="replace")

    found = re.search(step.summary, output, re.MULTILINE)
    if exit_code is None:
        outcome = Outcome.INTERRUPTED if interrupted.is_set() else Outcome.TIMED_OUT
    elif exit_code:
        outcome = Outcome.FAILED
    else:
        outcome = Outcome.PASSED if found else Outcome.RAN_NOTHING
    summary = "; ".join(found.groups()) if found else output.strip().rpartition("\n")[2].strip("= ")
    return Result(step, outcome, seconds, summary, output + logs)


def _ask_to_sum_up(process: subprocess.Popen) -> None:
    """On Ctrl-C, pytest still prints the failures so far."""
    os.killpg(process.pid, signal.SIGINT)
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(_SECONDS_TO_SUM_UP)


def _server_logs(scratch: Path) -> str:
    logs = ""
    for path in scratch.rglob("*log"):
        with contextlib.suppress(OSError):  # Its server may have just ended.
            logs += f"\nThe end of {path.name}:\n{path.read_text(errors='replace')[-_LOG_TAIL:]}"
    return logs
