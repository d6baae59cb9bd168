"""Runs one request of our own at a time, in what clients leave of the engine."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from vllm.v1.request import RequestStatus

if TYPE_CHECKING:
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.request import Request

TOKENS_PER_STEP = 256
MAX_KV_USAGE = 0.8
PATIENCE_STEPS = 100


class Pacer:
    """vLLM has no priority that is low enough: it serves running requests before waiting ones.

    So our request is in its list of running ones only while it plans a step that has room to spare.
    Load balancers and vLLM's gauges never see it either.
    """

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._steps_waited = 0
        # vLLM splits the prefill of a Mamba model only between blocks.
        self._chunk = max(TOKENS_PER_STEP, scheduler.block_size)
        config = scheduler.scheduler_config
        if not config.enable_chunked_prefill or config.disable_chunked_mm_input:
            self._chunk = scheduler.max_num_scheduled_tokens

    def schedule(
        self, request: Request, stock: Callable[[], SchedulerOutput]
    ) -> tuple[SchedulerOutput, bool]:
        """Returns the step, and whether `request` must now be given up."""
        scheduler = self._scheduler
        has_begun = request.status == RequestStatus.RUNNING
        if not self._has_room(request):
            if has_begun:  # Before the step, which may need its slot or its blocks.
                scheduler.finish_requests([request.request_id], RequestStatus.FINISHED_ABORTED)
            return stock(), has_begun or self._has_waited_too_long()
        if scheduler.get_request_counts()[1] or any(r.is_prefill_chunk for r in scheduler.running):
            output = stock()
            is_in_the_way = has_begun and scheduler.get_request_counts()[1] > 0
            return output, is_in_the_way or self._has_waited_too_long()

        output = self._schedule_with(request, stock)
        if request.request_id in output.num_scheduled_tokens:
            self._steps_waited = 0
        # Left in vLLM's queue, it would stand before the next client's request.
        is_queued = request.status != RequestStatus.RUNNING
        return output, is_queued or self._has_waited_too_long()

    def _has_room(self, request: Request) -> bool:
        scheduler = self._scheduler
        if sum(scheduler.get_request_counts()) >= scheduler.scheduler_config.max_num_seqs:
            return False
        capacity = scheduler.kv_cache_config.num_blocks * scheduler.block_size
        to_come = max(0, request.num_tokens - request.num_computed_tokens) / capacity
        return scheduler.kv_cache_manager.usage + to_come <= MAX_KV_USAGE

    def _schedule_with(
        self, request: Request, stock: Callable[[], SchedulerOutput]
    ) -> SchedulerOutput:
        scheduler = self._scheduler
        budget = scheduler.max_num_scheduled_tokens
        for_clients = len(scheduler.running) * (1 + scheduler.num_spec_tokens)
        scheduler.max_num_scheduled_tokens = min(budget, for_clients + self._chunk)
        if request.status == RequestStatus.RUNNING:
            scheduler.running.append(request)  # The last gets what is left, and is preempted first.
        else:
            scheduler.add_request(request)
        output = stock()
        scheduler.max_num_scheduled_tokens = budget
        if request.status == RequestStatus.RUNNING:
            scheduler.running.remove(request)
        return output

    def _has_waited_too_long(self) -> bool:
        self._steps_waited = (self._steps_waited + 1) % PATIENCE_STEPS
        return not self._steps_waited
