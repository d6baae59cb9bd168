"""One run of the examiner over some cases, as a scheduler sees it."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from vllm_safe_sampler.audits.examiner import Examiner
from vllm_safe_sampler.audits.jobs import Case, Job
from vllm_safe_sampler.contract.audits import Audit, Skip, skipped


class Examination:
    def __init__(
        self, examiner: Examiner, cases: list[Case], on_done: Callable[[list[Audit]], None]
    ) -> None:
        self._steps, self._cases, self._on_done = examiner.examine(cases), cases, on_done
        self._cancelled: Skip | None = None
        self.jobs: Sequence[Job] = ()
        adapters = (case.request.lora_request for case in cases)
        # Its own, and those that the engine has run since.
        self.adapters = {adapter.lora_int_id for adapter in adapters if adapter}

    def next_job(self) -> Job:
        return next(job for job in self.jobs if not job.is_over)

    def cancel(self, reason: Skip) -> None:
        self._cancelled = self._cancelled or reason
        for job in self.jobs:
            job.skip = reason

    def move_on(self) -> bool:
        """Returns whether it has ended."""
        if self._cancelled:
            self._on_done([skipped(self._cancelled)] * len(self._cases))
            return True
        try:
            while all(job.is_over for job in self.jobs):
                self.jobs = next(self._steps)
        except StopIteration as end:
            self._on_done(end.value)
            return True
        return False
