"""Test and time the safe sampler on this machine's GPU. Nothing is downloaded."""

import argparse
import math
import os
import signal
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

import torch

from scripts.gpu_check import report, steps
from scripts.gpu_check.parts import PARTS, Plan
from scripts.gpu_check.steps import Outcome, Result, Step
from scripts.harness import engine_options
from vllm_safe_sampler import settings

ROOT = Path(__file__).resolve().parents[2]
MAX_MINUTES, MAX_PART_MINUTES = 20, 8
_SECRET_OPTIONS = ("--hf-token", "--api-key")
_SECONDS_TO_WIND_UP = steps.MAX_SECONDS_TO_STOP + 5


def main(arguments: list[str]) -> int:
    start = time.monotonic()
    options, plan = _parse(arguments)
    os.chdir(ROOT)
    variables = _variables(plan)
    os.environ.update(variables)
    machine = report.describe_machine(variables, plan.is_rehearsal)
    print(machine, flush=True)
    interrupted = threading.Event()
    for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
        if signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
            signal.signal(number, lambda *_: interrupted.set())

    results = []
    for index, name in enumerate(options.parts):
        seconds_left = start + 60 * options.minutes - time.monotonic()
        seconds = time_limit(seconds_left, [PARTS[it].weight for it in options.parts[index:]])
        print(f"Running {name}, for at most {seconds:.0f} s", flush=True)
        with (options.reports / f"{name}.txt").open("w", encoding="utf-8") as file:
            print(f"# GPU check: {name}\n\n{machine}", file=file, flush=True)
            for result in run_part(PARTS[name].steps(plan), seconds, plan.jobs, interrupted):
                print(report.describe_result(result, plan.is_rehearsal), file=file, flush=True)
                results.append((name, result))

    print(f"\nThe reports are in {options.reports}\n")
    if plan.is_rehearsal:
        print(report.REHEARSAL)
    for name, result in results:
        print(report.table_row(name, result, plan.is_rehearsal))
    return int(any(result.outcome != Outcome.PASSED for _, result in results))


def time_limit(seconds_left: float, weights: list[int]) -> float:
    """For the first of these parts. If it hangs, each later one still gets its share."""
    share = (seconds_left - _SECONDS_TO_WIND_UP) * weights[0] / sum(weights)
    return max(0, min(share, 60 * MAX_PART_MINUTES - _SECONDS_TO_WIND_UP))


def run_part(
    part: list[Step], seconds: float, jobs: int, interrupted: threading.Event
) -> Iterator[Result]:
    deadline = time.monotonic() + seconds
    with ThreadPoolExecutor(jobs) as pool:
        running = [pool.submit(steps.run, step, deadline, interrupted) for step in part]
        yield from (future.result() for future in as_completed(running))


def _variables(plan: Plan) -> dict[str, str]:
    """Our settings are spelled out, so that the caller's own cannot change what is checked."""
    on_cpu = str(int(plan.is_rehearsal))
    return {
        **engine_options.OFFLINE,
        settings.POLICY: settings.Policy.REPAIR.value,
        settings.AUDIT: "0",
        settings.FLOAT16: "0",
        settings.FUSED_GPU: "0",
        settings.NO_GPU: on_cpu,
        "TRITON_INTERPRET": on_cpu,
        **({"CUDA_VISIBLE_DEVICES": ""} if plan.is_rehearsal else {}),
        "OMP_NUM_THREADS": "1",
        "PYTHONUNBUFFERED": "1",
    }


def _parse(arguments: list[str]) -> tuple[argparse.Namespace, Plan]:
    parser = argparse.ArgumentParser(
        prog="scripts/gpu-check",
        usage="%(prog)s [PART ...] [options] [-- vLLM's engine options]",
        description=__doc__,
        epilog="Exits with 0 if every step passed, 1 if not, and 2 if it could not start.",
    )
    parser.add_argument(
        "parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)} (default: all)"
    )
    parser.add_argument(
        "--reports",
        type=Path,
        default=ROOT / "build/gpu-check",
        metavar="FOLDER",
        help="where each part writes its report (default: build/gpu-check)",
    )
    parser.add_argument(
        "--minutes",
        type=float,
        default=MAX_MINUTES,
        help=f"for all parts (default: %(default)s); none gets more than {MAX_PART_MINUTES}",
    )
    parser.add_argument(
        "--jobs",
        type=int,
        default=max(1, min(12, len(os.sched_getaffinity(0)) * 3 // 4)),
        help="how many tests share the GPU at once (default here: %(default)s)",
    )
    parser.add_argument("--rehearse", action="store_true", help="on the CPU, measuring nothing")
    own, for_vllm = engine_options.split_off(arguments)
    options = parser.parse_intermixed_args(own)

    for name in options.parts:
        if name not in PARTS:
            parser.error(
                f"no part {name!r}; choose from {', '.join(PARTS)}. "
                "It checks the installed vLLM, and takes no path to one."
            )
    options.parts = [name for name in PARTS if name in (options.parts or PARTS)]
    if not 1 <= options.minutes < math.inf or options.jobs < 1:
        parser.error("--minutes and --jobs must be at least 1")
    if any(option.replace("_", "-").startswith(_SECRET_OPTIONS) for option in for_vllm):
        parser.error(f"reports show the engine options: leave out {' and '.join(_SECRET_OPTIONS)}")
    if not options.rehearse and not torch.cuda.is_available():
        parser.error("torch sees no GPU. To try the command on the CPU, pass --rehearse.")
    options.reports = options.reports.resolve()
    try:
        options.reports.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"--reports: {error}")
    return options, Plan(options.rehearse, options.jobs, for_vllm)
