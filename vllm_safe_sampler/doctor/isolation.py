"""Runs an examination in a process of its own.

That frees the GPU for the next one, keeps vLLM's log off the terminal, and leaves someone to
explain a crash.
"""

import multiprocessing
import os
import re
import signal
import tempfile
import traceback
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path

from vllm_safe_sampler.doctor.results import CannotRunError, Examination, Job, Progress, describe

_LOGGED_ERROR = re.compile(r"\b\w+(?:Error|Exception): .+")


def examine(job: Job, progress: Progress) -> Examination:
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    with tempfile.NamedTemporaryFile(prefix="doctor-", suffix=".log", delete=False) as file:
        log = Path(file.name)
    child = context.Process(target=_examine_here, args=(job, sender, log))
    child.start()
    sender.close()
    try:
        result = _relay(receiver, child, progress)
    except BaseException:
        child.terminate()
        log.unlink()
        raise
    finally:
        child.join(timeout=30)
        child.kill()
    if isinstance(result, Examination | CannotRunError):
        log.unlink()
        if isinstance(result, CannotRunError):
            raise result
        return result
    raise CannotRunError(f"{_explain(result, child.exitcode, log)}\nvLLM's log is in {log}")


def _relay(
    receiver: Connection, child: BaseProcess, progress: Progress
) -> Examination | CannotRunError | str | None:
    # Forked workers inherit the pipe, so it may stay open after the child has died.
    while receiver.poll(0.5) or child.is_alive():
        if receiver.poll():
            try:
                message = receiver.recv()
            except EOFError:
                break
            if not isinstance(message, tuple):
                return message
            progress(*message)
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


def _examine_here(job: Job, sender: Connection, log: Path) -> None:
    with log.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that it stops its workers.
    try:
        from vllm_safe_sampler.doctor import examination

        sender.send(examination.examine(job, lambda *step: sender.send(step)))
    except CannotRunError as error:
        sender.send(error)
    except Exception as error:
        traceback.print_exc()
        sender.send(describe(error))
