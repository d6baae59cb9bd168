"""Starts the drill's server, and stops all that it has started."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import httpx
import psutil

from vllm_safe_sampler.check.results import DrillError, Launch

REPLY_SECONDS = 300
STOP_SECONDS = 15
_LOGGED_ERROR = re.compile(
    r"(?:\b\w*(?:Error|Exception): |: error: )(?:\d+ validation error.*\n)?.+"
)
_OUR_PREFIX = f"{DrillError.__name__}: "


@contextlib.contextmanager
def private_server(vllm_args: list[str], log: Path) -> Iterator[tuple[httpx.Client, Launch]]:
    """Any user can reach a loopback port, so it listens on a socket in a folder of mode 0700."""
    with tempfile.TemporaryDirectory(prefix="drill-") as folder:
        socket, launch_file = f"{folder}/socket", Path(folder, "launch.json")
        command = [sys.executable, "-m", f"{__package__}.launcher", socket, str(launch_file)]
        with (
            process_tree([*command, *vllm_args], log) as process,
            httpx.Client(
                transport=httpx.HTTPTransport(uds=socket),
                base_url="http://localhost",
                timeout=REPLY_SECONDS,
                trust_env=False,
            ) as http,
        ):
            while not _answers(http):
                if (exit_code := process.poll()) is not None:
                    cause = cause_of_death(log.read_text(errors="replace"), exit_code)
                    raise DrillError(f"the server did not start: {cause}")
                time.sleep(0.2)
            yield http, Launch.load(launch_file)


@contextlib.contextmanager
def process_tree(command: list[str], log: Path) -> Iterator[subprocess.Popen[bytes]]:
    with (
        log.open("ab") as sink,
        subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=sink, stderr=sink, start_new_session=True
        ) as process,
    ):
        try:
            yield process
        finally:
            _stop(process)


def cause_of_death(log: str, exit_code: int) -> str:
    # vLLM logs the tracebacks of optional imports as warnings.
    lines = (line for line in log.splitlines() if not re.search(r"\b(WARNING|INFO|DEBUG) ", line))
    errors = _LOGGED_ERROR.findall("\n".join(lines))
    if exit_code == -signal.SIGKILL:
        return "it was killed, most likely for lack of memory"
    if not errors:
        return f"it ended with exit code {exit_code}"
    # A worker's error reaches the server's last line only as "See root cause above".
    cause = errors[0] if any("root cause" in error for error in errors) else errors[-1]
    return " ".join(cause.removeprefix(": error: ").removeprefix(_OUR_PREFIX).split())


def _answers(http: httpx.Client) -> bool:
    with contextlib.suppress(httpx.TransportError):
        return http.get("/health", timeout=2).is_success
    return False


def _stop(process: subprocess.Popen[bytes]) -> None:
    descendants = []
    try:
        if process.poll() is None:
            # Ray's workers leave the process group.
            descendants = psutil.Process(process.pid).children(recursive=True)
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(STOP_SECONDS)
    finally:  # Also on a second Ctrl-C.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        for descendant in descendants:
            with contextlib.suppress(psutil.NoSuchProcess):
                descendant.kill()
