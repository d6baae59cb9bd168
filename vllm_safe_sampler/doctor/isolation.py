"""Runs each engine in a process of its own.

That frees the GPU for the next one, keeps vLLM's log off the terminal, and leaves someone to
explain a crash.
"""

import contextlib
import functools
import multiprocessing
import os
import pkgutil
import re
import signal
import tempfile
import traceback
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from vllm_safe_sampler.doctor.results import (
    CannotRunError,
    EngineError,
    Examination,
    Job,
    Progress,
    describe,
)

_LOGGED_ERROR = re.compile(r"\b\w+(?:Error|Exception): .+")


def examine(job: Job, progress: Progress) -> Examination:
    return call("examination:examine", job, progress)


@contextlib.contextmanager
def environment(variables: dict[str, str]) -> Iterator[None]:
    """For the engines that start meanwhile, which read our settings as they import us."""
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(before)


def call(function: str, job: Job, *callbacks: Callable[..., None]) -> Any:
    """`function` is a name in this package, so that only the child imports vLLM."""
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    with tempfile.NamedTemporaryFile(prefix="doctor-", suffix=".log", delete=False) as file:
        log = Path(file.name)
    child = context.Process(target=_call_here, args=(function, job, len(callbacks), sender, log))
    child.start()
    sender.close()
    try:
        result = _relay(receiver, child, callbacks)
    except BaseException:
        child.terminate()
        log.unlink()
        raise
    finally:
        child.join(timeout=30)
        child.kill()
    if result is None or isinstance(result, str):
        raise EngineError(f"{_explain(result, child.exitcode, log)}\nvLLM's log is in {log}")
    log.unlink()
    if isinstance(result, CannotRunError):
        raise result
    return result


def _relay(
    receiver: Connection, child: BaseProcess, callbacks: Sequence[Callable[..., None]]
) -> object:
    """Returns the result, a `CannotRunError`, the text of another error, or None after a death."""
    # Forked workers inherit the pipe, so it may stay open after the child has died.
    while receiver.poll(0.5) or child.is_alive():
        if receiver.poll():
            try:
                message = receiver.recv()
            except EOFError:
                break
            if not isinstance(message, tuple):
                return message
            index, *arguments = message
            callbacks[index](*arguments)
    return None


def _explain(error: str | None, exit_code: int | None, log: Path) -> str:
    if error is None:
        if exit_code == -signal.SIGKILL:
            return "the engine was killed, most likely for lack of memory"
        return f"the engine died with exit code {exit_code}"
    # A worker's error reaches its engine only as "see stack trace for root cause".
    if "root cause" in error and (logged := _LOGGED_ERROR.search(log.read_text(errors="replace"))):
        return logged.group()
    return error


def _call_here(function: str, job: Job, num_callbacks: int, sender: Connection, log: Path) -> None:
    with log.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that it stops its workers.
    callbacks = (
        functools.partial(lambda *message: sender.send(message), index)
        for index in range(num_callbacks)
    )
    try:
        sender.send(pkgutil.resolve_name(f"{__package__}.{function}")(job, *callbacks))
    except CannotRunError as error:
        sender.send(error)
    except Exception as error:
        traceback.print_exc()
        sender.send(describe(error))
