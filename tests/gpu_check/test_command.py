"""scripts/gpu-check. `--rehearse` runs all of it, which takes too long for this suite."""

import os
import signal
import subprocess
import sys
import threading
import time
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from scripts.gpu_check import command, parts, steps
from scripts.gpu_check.steps import Outcome, Step
from scripts.harness.server import wait_until

# A step whose server, like those of the tests, has a process group of its own.
HANGS = """
import os, pathlib, signal, subprocess, sys, time
signal.signal(signal.SIGINT, signal.SIG_IGN)
server = subprocess.Popen(["sleep", "600"], start_new_session=True)
pathlib.Path(os.environ["TMPDIR"], "log").write_text("waiting for a barrier")
pathlib.Path(sys.argv[1]).write_text(str(server.pid))
time.sleep(600)
"""


def python(code, *arguments):
    return Step(code, [sys.executable, "-c", code, *map(str, arguments)], r"(\d+ done)")


def run_part(part, seconds=60, interrupted=None):
    return list(command.run_part(part, seconds, 1, interrupted or threading.Event()))


def test_a_step_passes_only_if_it_exits_with_0_and_has_done_something():
    missing = Step("missing", ["no-such-sanitizer"], "(.*)never")
    part = [missing, *map(python, ["print('2 done'); exit(1)", "pass", "print('3 done')"])]
    results = {result.step.name: result for result in run_part(part)}
    outcomes = [results[step.name].outcome for step in part]
    assert outcomes == [Outcome.FAILED, Outcome.FAILED, Outcome.RAN_NOTHING, Outcome.PASSED]
    assert "no-such-sanitizer" in results["missing"].summary


def test_tests_that_were_all_skipped_are_no_pass(tmp_path):
    (tests := tmp_path / "test_it.py").write_text("import pytest\ndef test(): pytest.skip()")
    variables = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    (result,) = run_part(
        [Step("tests", [*parts.PYTEST, str(tests)], parts.TESTS_PASSED, variables)]
    )
    assert (result.outcome, result.summary[:9]) == (Outcome.RAN_NOTHING, "1 skipped")


def test_a_step_that_hangs_is_stopped_with_its_server_and_keeps_the_log(tmp_path, monkeypatch):
    def clock():
        """Time is up once the server runs."""
        return time.monotonic() + 1000 * (pid_file.exists() and bool(pid_file.read_text()))

    pid_file = tmp_path / "pid"
    monkeypatch.setattr(steps, "time", SimpleNamespace(monotonic=clock))
    monkeypatch.setattr(steps, "_SECONDS_TO_SUM_UP", 0)
    results = run_part([python(HANGS, pid_file), python("print('1 done')")])
    assert {result.outcome for result in results} == {Outcome.TIMED_OUT, Outcome.NOT_RUN}
    assert "waiting for a barrier" in "".join(result.output for result in results)
    pid = int(pid_file.read_text())
    wait_until(lambda: not psutil.pid_exists(pid) or psutil.Process(pid).status() == "zombie")


@pytest.mark.parametrize("names", [list(parts.PARTS), ["throughput"], ["kernels", "sanitizer"]])
def test_parts_that_all_hang_keep_within_the_limits_and_each_gets_a_turn(names):
    left = 20 * 60
    for index in range(len(names)):
        seconds = command.time_limit(left, [parts.PARTS[name].weight for name in names[index:]])
        assert 45 < seconds < 8 * 60 - steps.MAX_SECONDS_TO_STOP
        left -= seconds + steps.MAX_SECONDS_TO_STOP
    assert left >= 0


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["path/to/vllm"], "takes no path"),
        (["--minutes", "nan"], "at least 1"),
        (["--", "--hf_token=secret"], "leave out --hf-token"),
        (["--rehearse", "--reports", __file__], "--reports: "),
        ([], "pass --rehearse"),
    ],
)
def test_bad_arguments_are_named(arguments, cause, capsys):
    with pytest.raises(SystemExit, match="2"):
        command.main(arguments)
    assert cause in capsys.readouterr().err


def test_every_file_of_tests_that_a_part_names_exists():
    plan = parts.Plan(is_rehearsal=False, jobs=1, engine_options=[])
    named = [
        argument.removeprefix("--ignore=")
        for part in parts.PARTS.values()
        for step in part.steps(plan)
        for argument in step.arguments
        if argument.startswith(("tests/", "--ignore=", "scripts/"))
    ]
    assert len(named) > 10
    assert [path for path in named if not (command.ROOT / path).exists()] == []


def gpu_check(tmp_path, *arguments, **variables):
    return subprocess.Popen(
        [
            sys.executable,
            command.ROOT / "scripts/gpu-check",
            "--rehearse",
            "--reports=out",
            *arguments,
        ],
        env=os.environ | {"HF_TOKEN": "a secret"} | variables,
        cwd=tmp_path,
        stdout=subprocess.PIPE,
        text=True,
    )


@pytest.mark.slow
def test_a_part_that_fails_is_reported_and_the_next_one_runs(tmp_path):
    fewer = "--deselect=tests/sampling/test_f --deselect=tests/sampling/test_guard.py::test_v"
    arguments = ["sanitizer", "drill", "--", "--safe-sampler-policy=unknown"]
    with gpu_check(tmp_path, *arguments, PYTEST_ADDOPTS=fewer) as process:
        *_, drill, sanitizer = process.communicate()[0].splitlines()
    assert process.returncode == 1
    assert drill.startswith("drill") and "FAILED" in drill and "must be one of" in drill
    assert sanitizer.startswith("sanitizer") and "rehearsed" in sanitizer
    report = (tmp_path / "out/sanitizer.txt").read_text()
    assert f"torch {version('torch')}" in report
    assert "A rehearsal" in report and "-m pytest" in report and "[gpu" in report
    assert "a secret" not in report + (tmp_path / "out/drill.txt").read_text()


@pytest.mark.slow
def test_an_interrupt_stops_the_step_and_still_prints_the_table(tmp_path):
    with gpu_check(tmp_path, "drill", "sanitizer") as process:
        wait_until(lambda: Path(tmp_path, "out/drill.txt").exists())
        wait_until(psutil.Process(process.pid).children)
        (step,) = psutil.Process(process.pid).children()
        process.send_signal(signal.SIGTERM)
        *_, drill, sanitizer = process.communicate()[0].splitlines()
    assert (process.returncode, step.is_running()) == (1, False)
    assert "INTERRUPTED" in drill and "NOT RUN" in sanitizer
