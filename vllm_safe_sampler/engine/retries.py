"""Recomputes a request from its prompt and its good tokens, in the modes where that is safe."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary, WeakSet

from typing_extensions import override
from vllm.sampling_params import SamplingParams
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request, RequestStatus

from vllm_safe_sampler.attach.seams import UnprotectedError

if TYPE_CHECKING:
    from vllm.config.vllm import VllmConfig
    from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1
    from vllm.v1.core.sched.output import SchedulerOutput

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


def _fields_that_skip_caches() -> dict[str, int]:
    """What vLLM makes of `skip_reading_prefix_cache`, which it reads only as a request arrives."""
    reading, skipping = (
        vars(Request("", [0], SamplingParams(skip_reading_prefix_cache=skips), None))
        for skips in (False, True)
    )
    fields = {
        name: value
        for name, value in skipping.items()
        if isinstance(value, int) and value != reading[name]
    }
    if not fields:
        raise UnprotectedError("this vLLM has no way to keep a retry out of the prefix cache")
    return fields


def hide_from_connector(connector: KVConnectorBase_V1, skips: Callable[[Request], bool]) -> None:
    """A connector may hold a copy of the bad KV, and not every one obeys a request that skips."""
    lookup = connector.get_num_new_matched_tokens

    def matched_tokens(request: Request, num_computed_tokens: int) -> tuple[int | None, bool]:
        found = lookup(request, num_computed_tokens)  # Connectors also track requests here.
        return (0, False) if skips(request) else found

    connector.get_num_new_matched_tokens = matched_tokens


class RetryingScheduler(Scheduler):
    def set_up_retries(self) -> None:
        self._skip_caches = _fields_that_skip_caches()
        self._retried: WeakSet[Request] = WeakSet()
        if self.connector is not None:
            hide_from_connector(self.connector, self._retried.__contains__)
        # Each maps to a length of the request, in tokens.
        self._undrafted_until: WeakKeyDictionary[Request, float] = WeakKeyDictionary()
        self._cache_hit_at: WeakKeyDictionary[Request, int] = WeakKeyDictionary()
        self._just_retried: WeakSet[Request] = WeakSet()

    def retry(self, request: Request) -> None:
        vars(request).update(self._skip_caches)
        self._retried.add(request)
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
