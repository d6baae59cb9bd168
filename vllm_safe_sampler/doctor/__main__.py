"""Finds out why a model gives NaN: runs it as vLLM would serve it, and watches every module."""

import argparse
import contextlib
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import rich.progress
from rich.console import Console
from rich.markup import escape

from vllm_safe_sampler import flags
from vllm_safe_sampler.attach.inspection import describe_missing, missing_for
from vllm_safe_sampler.attach.table import DOCTOR, TESTED_RELEASES
from vllm_safe_sampler.doctor import display, isolation, probes
from vllm_safe_sampler.doctor.diagnosis import Diagnosis, diagnose
from vllm_safe_sampler.doctor.results import CannotRunError, Job, Probe, Progress
from vllm_safe_sampler.doctor.trial import try_safe_float16

HEALTHY, FAULT, COULD_NOT_RUN, INTERRUPTED = 0, 1, 2, 130
_UNWRAPPED = 1000  # In a file or a pipe, each finding stays on one line.


def main(argv: list[str] | None = None) -> int:
    parser = _parser()
    ours, vllm_args = parser.parse_known_args(argv)
    if not vllm_args and not ours.config:
        parser.error("name the MODEL to examine")
    stderr = Console(stderr=True)
    try:
        job = Job(_apply_flags(ours, vllm_args), _users_probes(ours), ours.against)
        _check_vllm()
        with _progress(stderr) as progress:
            diagnosis = _diagnose(job, progress)
    except CannotRunError as error:
        stderr.print(display.plain(f"The doctor could not run: {error}"), soft_wrap=True)
        return COULD_NOT_RUN
    except KeyboardInterrupt:
        return INTERRUPTED
    if ours.json:
        print(json.dumps(diagnosis, default=display.as_json, indent=2))
    else:
        display.show(Console(width=None if sys.stdout.isatty() else _UNWRAPPED), diagnosis)
    return HEALTHY if diagnosis.healthy else FAULT


def _check_vllm() -> None:
    try:
        missing = missing_for(DOCTOR)
    except ModuleNotFoundError as error:
        tested = f"The tested releases are {TESTED_RELEASES}."
        raise CannotRunError(f"vLLM is not installed. {tested}") from error
    if missing:
        raise CannotRunError(f"{describe_missing(missing)}.")


def _diagnose(job: Job, progress: Progress) -> Diagnosis:
    progress("Starting vLLM", None)
    examined, reference = isolation.examine(job, progress), None
    if job.against is not None:
        progress("Starting vLLM for the comparison", None)
        other = Job(job.vllm_args, examined.probes, job.against, is_reference=True)
        reference = isolation.examine(other, progress)
    trial = try_safe_float16(job, diagnose(examined, reference), progress)
    return diagnose(examined, reference, trial)


def _apply_flags(ours: argparse.Namespace, vllm_args: list[str]) -> list[str]:
    try:
        return flags.apply(ours, vllm_args)
    except ValueError as error:
        raise CannotRunError(str(error)) from error


def _users_probes(ours: argparse.Namespace) -> list[Probe]:
    if ours.prompt is not None:
        return [probes.from_prompt(ours.prompt)]
    if ours.request is not None:
        return [Probe("request", _read_body(ours.request), is_users=True)]
    return []


def _read_body(path: str) -> dict[str, Any]:
    try:
        # As bytes, json reads UTF-8, -16 and -32, with or without a byte order mark.
        body = json.loads(sys.stdin.buffer.read() if path == "-" else Path(path).read_bytes())
    except OSError as error:
        raise CannotRunError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise CannotRunError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(body, dict) or not body.keys() & {"prompt", "messages", "input"}:
        raise CannotRunError(
            f"{path} must hold one request to /v1/completions, /v1/chat/completions or "
            '/v1/embeddings: an object with "prompt", "messages" or "input"'
        )
    return body


@contextlib.contextmanager
def _progress(console: Console) -> Iterator[Progress]:
    """A live bar on a terminal, and one line for each stage in a log."""
    columns = (
        rich.progress.TextColumn("{task.description}"),
        rich.progress.BarColumn(),
        rich.progress.TimeElapsedColumn(),
    )
    live = console.is_interactive
    with rich.progress.Progress(*columns, console=console, transient=True, disable=not live) as bar:
        stage, task = None, bar.add_task("")

        def report(new_stage: str, done: float | None) -> None:
            nonlocal stage, task
            if new_stage != stage:
                stage, text = new_stage, display.plain(new_stage)
                bar.remove_task(task)
                task = bar.add_task(escape(text.plain), total=None if done is None else 1)
                if not live:
                    console.print(text, soft_wrap=True)
            bar.update(task, completed=done)

        yield report


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m vllm_safe_sampler.doctor",
        usage="%(prog)s MODEL [vllm serve options] [--prompt TEXT | --request BODY.json] "
        "[--against DTYPE_OR_CHECKPOINT] [--json] [--safe-float16] [--no-gpu]",
        description=__doc__,
        epilog="Other arguments are those of `vllm serve`: give the ones that your server has. "
        "Exits with 0 if the model is healthy, 1 for a fault, and 2 if it could not run.",
        allow_abbrev=False,
    )
    flags.add_to(parser)
    own = parser.add_mutually_exclusive_group()
    own.add_argument("--prompt", metavar="TEXT", help="a prompt to try besides the built-in ones")
    own.add_argument(
        "--request", metavar="BODY.json", help="a completion or chat request; - is standard input"
    )
    parser.add_argument(
        "--against",
        metavar="DTYPE_OR_CHECKPOINT",
        help="run this too, and show where the answers part and which of them loop",
    )
    parser.add_argument("--json", action="store_true", help="print the diagnosis as JSON")
    return parser


if __name__ == "__main__":
    # A model writes any character, whatever the terminal's encoding.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    sys.exit(main())
