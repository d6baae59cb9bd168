"""Recomputes a request from its prompt and its good tokens, in the modes where that is safe."""

import math
import time
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from typing_extensions import override
from vllm.config import VllmConfig
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request, RequestStatus

# Tokens without drafts after a request's first, second and last retry. A draft's NaN leaks to
# the rows before it, so a draft that keeps doing that must not use up the retries and fail it.
DRAFT_PAUSES = (4, 64, math.inf)


def retries_are_safe(config: VllmConfig) -> bool:
    """A layerwise Mooncake producer raises on any preemption, which kills the engine."""
    transfer = config.kv_transfer_config
    return transfer is None or not _sends_layerwise(vars(transfer))


def _sends_layerwise(connector: dict[str, Any]) -> bool:
    options = connector.get("kv_connector_extra_config") or {}
    if options.get("transfer_mode") == "layerwise":
        return connector.get("kv_role") != "kv_consumer"
    return any(map(_sends_layerwise, options.get("connectors", ())))  # A MultiConnector's.


class RetryingScheduler(Scheduler):
    def set_up_retries(self) -> None:
        # Each maps to a length of the request, in tokens.
        self._undrafted_until: WeakKeyDictionary[Request, float] = WeakKeyDictionary()
        self._cache_hit_at: WeakKeyDictionary[Request, int] = WeakKeyDictionary()
        self._just_retried: WeakSet[Request] = WeakSet()

    def retry(self, request: Request) -> None:
        request.prefix_cache_hit_limit = 0  # Skips the prefix cache and every KV connector.
        self._just_retried.add(request)
        if request.status == RequestStatus.RUNNING:
            self.running.remove(request)
            self._preempt_request(request, time.monotonic(), drop_stale_output=True)
        else:  # vLLM preempted it while this step ran, and would deliver the steps behind it.
            request.drop_stale_output = True

    def pause_drafts(self, request: Request, num_retries: int) -> None:
        self._undrafted_until[request] = request.num_tokens + DRAFT_PAUSES[num_retries - 1]

    def began_with_cached_kv(self, request: Request) -> bool:
        """Whether it has had no token since it started, or resumed, on KV from a cache."""
        return self._cache_hit_at.get(request) == request.num_tokens

    @override
    def schedule(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        if self._undrafted_until:
            self._drop_paused_drafts()
        output = super().schedule(*args, **kwargs)
        # Requests that resume after a preemption are among these.
        for new in output.scheduled_new_reqs:
            if new.num_computed_tokens:
                request = self.requests[new.req_id]
                self._cache_hit_at[request] = request.num_tokens
        if self._just_retried:
            self._just_retried.clear()
        return output

    @override
    def _handle_blocked_waiting_request(self, request: Request) -> bool:
        """The worker that keeps routed experts must see a request's run end before the next."""
        if self.aux_output_connector is not None and (
            request in self._just_retried or request.num_stale_output_tokens
        ):
            return False
        return super()._handle_blocked_waiting_request(request)

    def _drop_paused_drafts(self) -> None:
        for request, length in list(self._undrafted_until.items()):
            if request.num_tokens < length:
                request.spec_token_ids = []
            else:
                del self._undrafted_until[request]
