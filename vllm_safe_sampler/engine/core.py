"""vLLM's engine core, with a safe scheduler and a health status that its API servers share."""

import weakref

from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine.core import EngineCore

from vllm_safe_sampler import settings
from vllm_safe_sampler.attach.seams import UnprotectedError, adopt
from vllm_safe_sampler.engine.scheduler import SafeScheduler

FINDINGS_PER_RANK = 3


class SafeEngineCore(EngineCore):
    def set_up(self, wider_dtype: str | None) -> None:
        self._wider_dtype = wider_dtype
        self._fails_canary = False

    @property
    def scheduler(self) -> SafeScheduler:
        return self._safe_scheduler

    @scheduler.setter
    def scheduler(self, scheduler: Scheduler) -> None:
        """vLLM's `__init__` comes here, once it has built the scheduler that the user chose."""
        if not isinstance(scheduler, Scheduler):
            raise UnprotectedError(f"{type(scheduler).__name__} is not one of vLLM's schedulers")
        core = weakref.proxy(self)  # A cycle would keep the model's memory after `del llm`.
        self._safe_scheduler = adopt(scheduler, SafeScheduler)
        self._safe_scheduler.set_up(lambda: core._weight_findings(), self._wider_dtype)

    def safe_sampler_status(self, fails_canary: bool | None = None) -> tuple[str, bool]:
        """A utility method, which API servers call by name."""
        if fails_canary is not None:
            self._fails_canary = fails_canary
        return settings.identity(), self._fails_canary

    def _weight_findings(self) -> list[str]:
        ranks = self.collective_rpc("safe_sampler_findings")
        return [finding for findings in ranks for finding in findings[:FINDINGS_PER_RANK]]
