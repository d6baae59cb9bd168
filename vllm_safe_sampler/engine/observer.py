"""Policy `observe`: counts and logs what `repair` would do, and leaves every request alone."""

from __future__ import annotations

from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from typing_extensions import override
from vllm import envs
from vllm.v1.core.sched.scheduler import Scheduler

from vllm_safe_sampler.contract.messages import NO_ALLOWED_TOKEN
from vllm_safe_sampler.contract.reports import StepReport, Tally
from vllm_safe_sampler.contract.verdict import Verdict
from vllm_safe_sampler.engine import kv_cache
from vllm_safe_sampler.engine.diagnosis import AskRanks
from vllm_safe_sampler.engine.fault_log import FaultLog
from vllm_safe_sampler.engine.rulings import faulty_rows
from vllm_safe_sampler.engine.scheduler import takes_output

if TYPE_CHECKING:
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.engine import EngineCoreOutputs
    from vllm.v1.outputs import ModelRunnerOutput
    from vllm.v1.request import Request


class ObservingScheduler(Scheduler):
    def set_up(self, ask_ranks: AskRanks) -> None:
        self._fault_log = FaultLog(ask_ranks)
        self._tallies: WeakKeyDictionary[Request, Tally] = WeakKeyDictionary()

    @override
    def update_from_output(
        self, scheduler_output: SchedulerOutput, model_runner_output: ModelRunnerOutput
    ) -> dict[int, EngineCoreOutputs]:
        if reports := model_runner_output.num_nans_in_logits:
            model_runner_output.num_nans_in_logits = None
            for req_id, report in reports.items():
                if takes_output(request := self.requests.get(req_id)):
                    self._observe(request, report)
        return super().update_from_output(scheduler_output, model_runner_output)

    def _observe(self, request: Request, report: StepReport) -> None:
        rank = self.vllm_config.parallel_config.data_parallel_index
        tally = self._tallies.setdefault(request, Tally(engine_rank=rank))
        for verdict, position, _ in faulty_rows(report, request.num_tokens):
            if action := _count(tally, verdict):
                kv = kv_cache.held_by(self.kv_cache_manager, request)
                # Nothing is recomputed, so any fault may be one that lasts.
                self._fault_log.fault(request, verdict, position, action, kv, lasts=True)
        if not envs.VLLM_USE_RUST_FRONTEND:  # Which has no reader for it.
            request.num_nans_in_logits = tally.pack()


def _count(tally: Tally, verdict: Verdict) -> str | None:
    """Returns what to log, if this row is news."""
    if tally.dead or tally.empty:  # Under `repair`, the rows after that one would be others.
        return None
    if verdict == Verdict.DAMAGED and tally.damaged:
        # It has stayed, so the first such row would have been repaired too.
        is_news = not tally.repaired_steps
        tally.repaired_steps += 1 + is_news
        return "would be repaired" if is_news else None
    tally.add(verdict.name.lower())
    if verdict == Verdict.EMPTY:
        tally.error = NO_ALLOWED_TOKEN
        return "would be ended"
    tally.observed = 1
    return "would be recomputed"
