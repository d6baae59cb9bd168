"""vLLM's engine core, with a safe scheduler and a health status that its API servers share."""

import functools
import weakref
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from typing_extensions import override
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine.core import EngineCore

from vllm_safe_sampler import settings
from vllm_safe_sampler.attach import inspection, table
from vllm_safe_sampler.attach.seams import UnprotectedError, adopt, require_names
from vllm_safe_sampler.contract.audits import Audit
from vllm_safe_sampler.contract.status import EngineStatus, WeightsStatus
from vllm_safe_sampler.engine.observer import ObservingScheduler
from vllm_safe_sampler.engine.scheduler import SafeScheduler

if TYPE_CHECKING:
    from vllm_safe_sampler.audits.core import AuditingEngineCore


class SafeEngineCore(EngineCore):
    def set_up(self, overflow_advice: str | None) -> None:
        self._overflow_advice = overflow_advice
        self._ranks: list[WeightsStatus] = []
        self._tried_version: int | None = None
        self._fails_canary = False

    @property
    def scheduler(self) -> Scheduler:
        return self._safe_scheduler

    @scheduler.setter
    def scheduler(self, scheduler: Scheduler) -> None:
        """vLLM's `__init__` comes here, once it has built the scheduler that the user chose."""
        if not isinstance(scheduler, Scheduler):
            raise UnprotectedError(f"{type(scheduler).__name__} is not one of vLLM's schedulers")
        core = weakref.proxy(self)  # A cycle would keep the model's memory after `del llm`.

        def ask_ranks(method: str, *args: object) -> list[Any]:
            return core.collective_rpc(method, args=args)

        if settings.only_observes():
            adopt(scheduler, ObservingScheduler).set_up(ask_ranks)
        else:
            adopt(scheduler, SafeScheduler).set_up(ask_ranks, self._overflow_advice)
        self._safe_scheduler = scheduler
        if settings.audits():
            self._with_audits()

    @override
    @functools.wraps(EngineCore.reset_prefix_cache)  # vLLM checks a call against its signature.
    def reset_prefix_cache(self, *args: Any, **kwargs: Any) -> bool:
        """The only sign of weights that are written in place: their trainer must call this."""
        if not self.model_executor.is_sleeping:  # Else `wake_up` will tell the ranks.
            self.collective_rpc("safe_sampler_note_change")
        return super().reset_prefix_cache(*args, **kwargs)

    def safe_sampler_status(
        self, tried_version: int | None = None, fails_canary: bool | None = None
    ) -> tuple[object, ...]:
        """API servers call this by name, and get an `EngineStatus` as a tuple, which msgpack takes.

        With arguments, they tell of a canary that ran on that version of the weights.
        """
        if tried_version is not None:
            self._tried_version = tried_version
        if fails_canary is not None:
            self._fails_canary = fails_canary
        return tuple(self._status()._replace(audits=self.take_audit_news()))

    def safe_sampler_audit(self, rollouts: list[Any]) -> Future[list[tuple[Any, ...]]]:
        """`audit` calls this by name."""
        return self._with_audits().audit_now(rollouts)

    def take_audit_news(self) -> list[tuple[Audit, int]]:
        return []

    def _with_audits(self) -> "AuditingEngineCore":
        """Until then, a step runs no line of theirs."""
        require_names(inspection.missing_for(table.AUDITS))
        from vllm_safe_sampler.audits.core import AuditingEngineCore

        if not isinstance(self, AuditingEngineCore):
            adopt(self, AuditingEngineCore).set_up_audits(settings.audit_fraction())
        return adopt(self, AuditingEngineCore)

    def _status(self) -> EngineStatus:
        if not self.model_executor.is_sleeping:  # A checkpointed worker does not answer.
            self._ranks = self.collective_rpc("safe_sampler_status")
        version = sum(rank.version for rank in self._ranks)
        return EngineStatus(
            settings.identity(),
            version,
            can_run=not self.is_sleeping() and all(rank.can_run for rank in self._ranks),
            num_findings=sum(rank.num_findings for rank in self._ranks),
            is_tried=version == self._tried_version,
            fails_canary=self._fails_canary,
            audits=[],
        )
