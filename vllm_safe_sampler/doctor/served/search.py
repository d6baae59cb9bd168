"""Runs the user's configuration, and after a fault switches its options off until it is gone."""

import dataclasses
from collections.abc import Callable

from vllm_safe_sampler import settings
from vllm_safe_sampler.doctor import isolation
from vllm_safe_sampler.doctor.results import CannotRunError, EngineError, Job, Progress
from vllm_safe_sampler.doctor.served import advice
from vllm_safe_sampler.doctor.served.results import (
    INTERMITTENT,
    NOT_STARTED,
    OPTION,
    PERSISTENT,
    Run,
    Served,
)
from vllm_safe_sampler.doctor.served.switches import titles

# Only a guard that retries marks the requests that had a NaN.
_SETTINGS = {settings.POLICY: settings.Policy.REPAIR.value, settings.AUDIT: "1"}


def try_as_served(job: Job, progress: Progress) -> Served:
    def run_again(switched_off: list[str]) -> Run:
        try:
            return run_once(job, switched_off, progress)
        except CannotRunError as error:  # What the first run has found still stands.
            return Run(switched_off, crash=str(error))

    try:
        first = run_once(job, [], progress)
    except CannotRunError as error:
        return Served([], NOT_STARTED, refusal=str(error))
    return search(first, run_again)


def search(first: Run, run_again: Callable[[list[str]], Run]) -> Served:
    """A fault that comes and goes could frame any option, so both sides must happen twice."""
    runs = [first]

    def is_cured_by(switched_off: list[str]) -> bool:
        runs.append(run_again(switched_off))
        return _is_cured(first, runs[-1])

    def find() -> tuple[str, list[str]]:
        runs.append(run_again([]))
        if not runs[-1].has_fault:
            return INTERMITTENT, []
        together = [first.on] if len(first.on) > 1 else []
        for options in [[name] for name in first.on] + together:
            if is_cured_by(options):
                return (OPTION, options) if is_cured_by(options) else (INTERMITTENT, [])
        return PERSISTENT if runs[-1].has_fault else INTERMITTENT, []

    if not first.has_fault:
        return Served(runs, unchecked=list(advice.unchecked(first)))
    cause, options = find()
    return Served(runs, cause, options)


def _is_cured(faulty: Run, run: Run) -> bool:
    """A mismatch must have become a match: a skipped audit proves nothing."""
    matches = {round_.name: round_.matches for round_ in run.rounds}
    mismatched = (round_ for round_ in faulty.rounds if round_.mismatches)
    return not run.has_fault and all(matches[it.name] > it.matches for it in mismatched)


def run_once(job: Job, switched_off: list[str], progress: Progress) -> Run:
    without = f", without {titles(switched_off)}" if switched_off else ""
    progress(f"Starting vLLM as served{without}", None)
    job = Job(job.vllm_args, job.probes, switched_off=tuple(switched_off))
    so_far: list[Run] = []
    try:
        with isolation.environment(_SETTINGS):
            return isolation.call("served.run:serve", job, progress, so_far.append)
    except EngineError as error:
        if not so_far:  # It died before it had read the options, so none is to blame.
            raise
        return dataclasses.replace(so_far[-1], crash=str(error))
