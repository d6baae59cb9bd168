"""Picks requests to audit, and gets each examination's jobs through the engine."""

from __future__ import annotations

import functools
import random
from collections import deque
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import torch
from typing_extensions import override
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import RequestStatus

from vllm_safe_sampler.audits.aftermath import Aftermath
from vllm_safe_sampler.audits.examination import Examination
from vllm_safe_sampler.audits.examiner import Examiner
from vllm_safe_sampler.audits.jobs import Case, Job, JobMaker, Recording
from vllm_safe_sampler.audits.judging import Noise
from vllm_safe_sampler.audits.orders import ORDERS, SCORES
from vllm_safe_sampler.audits.pacing import Pacer
from vllm_safe_sampler.audits.scope import can_replay
from vllm_safe_sampler.contract.audits import Audit, Skip, skipped
from vllm_safe_sampler.engine import kv_cache
from vllm_safe_sampler.engine.retries import hide_from_connector

if TYPE_CHECKING:
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.engine import EngineCoreOutputs
    from vllm.v1.outputs import ModelRunnerOutput

MAX_RECORDINGS = 32
MAX_BACKLOG = 32


class AuditingScheduler(Scheduler):
    def set_up_audits(self, fraction: float, get_block_hasher: Callable[[], Any]) -> None:
        self._fraction = fraction
        # There each rank has a scheduler of its own, and all must plan the same steps.
        backend = self.vllm_config.parallel_config.distributed_executor_backend
        self._lottery = random.Random(0) if backend == "external_launcher" else random.Random()
        model = self.vllm_config.model_config
        noise = Noise(torch.finfo(model.dtype).eps)
        self._examiner = Examiner(JobMaker(model, get_block_hasher, self._lottery), noise)
        self._pacer = Pacer(self)
        self.aftermath = Aftermath(self.kv_cache_manager)
        self._recordings: dict[str, Recording] = {}  # Of clients' requests.
        self._own_jobs: dict[str, Job] = {}
        self._backlog: deque[Examination] = deque()
        self._awaited: list[Examination] = []
        if self.connector is not None:
            hide_from_connector(self.connector, lambda it: it.request_id in self._own_jobs)

    def audit_now(self, cases: list[Case], on_done: Callable[[list[Audit]], None]) -> None:
        """For a caller who waits: the jobs run all at once, as ordinary requests."""
        self._awaited.append(self._examination(cases, on_done))

    def cancel_audits(self) -> None:
        """Afterwards no request of ours holds a block or takes another step."""
        for recording in self._recordings.values():
            recording.skip = Skip.WEIGHTS
        for examination in (*self._backlog, *self._awaited):
            examination.cancel(Skip.WEIGHTS)
        self._move_on()

    @override
    def has_unfinished_requests(self) -> bool:
        has_audits = self._recordings or self._own_jobs or self._backlog or self._awaited
        return bool(has_audits) or super().has_unfinished_requests()

    @override
    def set_pause_state(self, pause_state: PauseState) -> None:
        self.cancel_audits()
        super().set_pause_state(pause_state)

    @override
    def finish_requests(self, request_ids: str | Iterable[str] | None, *args: Any) -> Any:
        if request_ids is None:  # All of them, before a pause or a shutdown.
            self.cancel_audits()
        return super().finish_requests(request_ids, *args)

    @override
    def schedule(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        stock = functools.partial(super().schedule, *args, **kwargs)
        self._move_on()
        for job in self._own_jobs.values():
            job.request.spec_token_ids = []
        if self._backlog:
            job = self._backlog[0].next_job()
            self._own_jobs[job.request.request_id] = job
            output, gives_up = self._pacer.schedule(job.request, stock)
            if gives_up:
                self._backlog[0].cancel(Skip.LOAD)
            self._drop_displaced_adapters()
        else:
            output = stock()
        if self._fraction and self.pause_state == PauseState.UNPAUSED:
            self._pick(output)
        if self._recordings or self._own_jobs:
            self._give_orders(output)
        return output

    @override
    def update_from_output(
        self, scheduler_output: SchedulerOutput, model_runner_output: ModelRunnerOutput
    ) -> dict[int, EngineCoreOutputs]:
        reports = model_runner_output.num_nans_in_logits or {}
        scores = reports.pop(SCORES, {})
        for req_id in self._own_jobs.keys() & reports.keys() if reports else ():
            del reports[req_id]  # A rerun has no client to retry for, or to count an error for.
            self._own_jobs[req_id].skip = Skip.NOT_FINITE
        # The frontend ignores the outputs of our own requests, whose ids it does not know.
        results = super().update_from_output(scheduler_output, model_runner_output)
        for req_id in vars(scheduler_output).get(ORDERS, ()):
            if job := self._recordings.get(req_id) or self._own_jobs.get(req_id):
                job.take(scores.get(req_id))
        return results

    def _pick(self, output: SchedulerOutput) -> None:
        for new in output.scheduled_new_reqs:
            request = self.requests[new.req_id]
            is_new = not request.num_preemptions and not request.num_output_tokens
            is_a_clients = new.sampling_params is not None and new.req_id not in self._own_jobs
            if not (is_new and is_a_clients and self._lottery.random() < self._fraction):
                continue
            if not can_replay(request, self.vllm_config):
                self.aftermath.count(skipped(Skip.UNSUPPORTED))
            elif len(self._recordings) == MAX_RECORDINGS:
                self.aftermath.count(skipped(Skip.LOAD))
            else:
                self._recordings[new.req_id] = Recording(request, new.num_computed_tokens)

    def _give_orders(self, output: SchedulerOutput) -> None:
        orders = {}
        for req_id, job in (self._recordings | self._own_jobs).items():
            if num_scheduled := output.num_scheduled_tokens.get(req_id):
                has_drafts = req_id in output.scheduled_spec_decode_tokens
                if order := job.order(num_scheduled, has_drafts):
                    orders[req_id] = order
                if req_id in self._own_jobs:  # So that vLLM reuses its blocks before any other.
                    held = self.kv_cache_manager.get_block_ids(req_id)
                    newest = [set(block_ids[-num_scheduled - 2 :]) for block_ids in held]
                    kv_cache.evict_blocks(self.kv_cache_manager, newest)
        vars(output)[ORDERS] = orders

    def _move_on(self) -> None:
        for req_id in [req_id for req_id, job in self._recordings.items() if job.is_over]:
            self._queue(self._recordings.pop(req_id))
        self._drop_displaced_adapters()
        while self._backlog and self._backlog[0].move_on():
            self._backlog.popleft()
        self._awaited = [examination for examination in self._awaited if not examination.move_on()]
        for req_id in [req_id for req_id, job in self._own_jobs.items() if job.is_over]:
            del self._own_jobs[req_id]
            super().finish_requests([req_id], RequestStatus.FINISHED_ABORTED)
        for job in (job for examination in self._awaited for job in examination.jobs):
            if not job.is_over and job.request.request_id not in self._own_jobs:
                self._own_jobs[job.request.request_id] = job
                self.add_request(job.request)

    def _queue(self, recording: Recording) -> None:
        if recording.failure or len(self._backlog) == MAX_BACKLOG:
            self.aftermath.count(skipped(recording.failure or Skip.LOAD))
        else:
            self._backlog.append(self._examination([recording.case()], lambda audits: None))

    def _examination(self, cases: list[Case], on_done: Callable[..., None]) -> Examination:
        def conclude(audits: list[Audit]) -> None:
            for case, audit in zip(cases, audits, strict=True):
                self.aftermath.conclude(case, audit)
            on_done(audits)

        return Examination(self._examiner, cases, conclude)

    def _drop_displaced_adapters(self) -> None:
        """Workers keep the last few. Loading one again could fail, which kills the engine."""
        for examination in self._backlog:
            if examination.adapters:
                running = (it.lora_request for it in self.running if it.lora_request)
                examination.adapters.update(adapter.lora_int_id for adapter in running)
                if len(examination.adapters) > self.lora_config.max_loras:
                    examination.cancel(Skip.LOAD)
