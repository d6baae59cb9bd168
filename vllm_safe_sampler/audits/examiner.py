"""Which jobs an audit runs, and what it concludes from them."""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Generator, Sequence
from typing import TypeVar

import numpy as np

from vllm_safe_sampler.audits.jobs import Case, Job, JobMaker, Rerun
from vllm_safe_sampler.audits.judging import BROKEN, Gap, Noise, noise_of_request
from vllm_safe_sampler.contract.audits import Audit, Outcome, Skip, skipped

NUM_PROBES = 3

T = TypeVar("T")
# Yields jobs, and goes on once all of them are over.
Steps = Generator[Sequence[Job], None, T]


class Examiner:
    def __init__(self, make: JobMaker, noise: Noise) -> None:
        self._make, self._noise = make, noise
        self._seeds = itertools.count()

    def examine(self, cases: list[Case]) -> Steps[list[Audit]]:
        """Replays each case. One whose gap is beyond the replica's noise gets a control.

        That decodes the same tokens from clean KV, and so shows this very request's noise.
        """
        if cases and self._noise.probed is None and (yield from self._probe()) is None:
            return [skipped(Skip.UNSUPPORTED)] * len(cases)
        replays = [self._make.replay(case) for case in cases]
        yield replays
        gaps = {i: _gap(replay) for i, replay in enumerate(replays) if not replay.failure}
        for gap in gaps.values():
            self._noise.note(gap)
        level = self._noise.level()
        controls = {
            i: self._make.rerun(cases[i], gap.window.start, gap.window.stop)
            for i, gap in gaps.items()
            if gap.exceeds(level)
        }
        yield list(controls.values())

        audits = [
            _judge(replay, gaps.get(i), controls.get(i), level) for i, replay in enumerate(replays)
        ]
        # A broken decode kernel spoils the control too. Unlike an odd prompt, it spoils a probe.
        wild = [i for i in gaps if audits[i].reason == Skip.UNSTABLE and gaps[i].size > BROKEN]
        if wild and ((yield from self._probe()) or 0) > BROKEN:
            for i in wild:
                audits[i] = _mismatch(gaps[i], level)
        return audits

    def _probe(self) -> Steps[float | None]:
        """The gap between decoding and prefilling, on text of the model's own."""
        probes = [self._make.probe(next(self._seeds)) for _ in range(NUM_PROBES)]
        yield probes
        replays = [self._make.replay(probe.case()) for probe in probes if not probe.failure]
        yield replays
        if not (sizes := [_gap(replay).size for replay in replays if not replay.failure]):
            return None
        if (size := statistics.median(sizes)) <= BROKEN:
            self._noise.probed = size
        return size


def _gap(replay: Rerun) -> Gap:
    return Gap(replay.case.scores, replay.scores, replay.case.scale.temperature)


def _judge(replay: Rerun, gap: Gap | None, control: Rerun | None, level: float) -> Audit:
    if failure := replay.failure or (control and control.failure):
        return skipped(failure)
    assert gap is not None
    if control is None:
        return Audit(Outcome.MATCH.value, gap.size)

    def from_control(scores: np.ndarray) -> Gap:
        return Gap(scores[gap.window], control.scores[gap.window], replay.case.scale.temperature)

    noise = noise_of_request(level, from_control(replay.scores).size)
    if gap.exceeds(noise) and from_control(replay.case.scores).exceeds(noise):
        return _mismatch(gap, noise)
    return skipped(Skip.UNSTABLE, gap.size)


def _mismatch(gap: Gap, noise: float) -> Audit:
    return Audit(Outcome.MISMATCH.value, gap.size, gap.first_position(noise))
