"""Reads the engine's tallies: counts them, marks their outputs and fails their requests."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from typing_extensions import override
from vllm import envs
from vllm.outputs import CompletionOutput, RequestOutput
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine.output_processor import OutputProcessor, RequestState
from vllm.v1.metrics.stats import IterationStats

from vllm_safe_sampler.attach.seams import UnprotectedError, adopt
from vllm_safe_sampler.contract.messages import INVALID_LOGITS
from vllm_safe_sampler.contract.reports import FAULTS, NO_REPAIRS, OUTCOMES, Tally
from vllm_safe_sampler.frontend import errors
from vllm_safe_sampler.frontend.collector import FailingCollector
from vllm_safe_sampler.frontend.metrics import COUNTERS
from vllm_safe_sampler.frontend.reply import Reply, current_reply

if TYPE_CHECKING:
    from vllm.engine.protocol import EngineClient
    from vllm.v1.engine import EngineCoreOutput, EngineCoreRequest
    from vllm.v1.engine.output_processor import OutputProcessorOutput

CompletionOutput.safe_sampler = None


def protect_output_processor(
    stock: Callable[..., None], processor: OutputProcessor, *args: Any, **kwargs: Any
) -> None:
    if envs.VLLM_USE_RUST_FRONTEND:
        raise UnprotectedError("VLLM_USE_RUST_FRONTEND is set, but this frontend is Python's")
    stock(processor, *args, **kwargs)
    adopt(processor, SafeOutputProcessor).set_up()


def note_serving_classes(
    stock: Callable[..., None],
    models: Any,
    engine_client: EngineClient,
    *args: Any,
    **kwargs: Any,
) -> None:
    """Ray Serve and others build replies with vLLM's serving classes, but in their own app."""
    stock(models, engine_client, *args, **kwargs)
    if (processor := getattr(engine_client, "output_processor", None)) is not None:
        processor.callers_see_marks = False


def merge_outputs(
    stock: Callable[..., None], merged: RequestOutput, next_output: RequestOutput, aggregate: bool
) -> None:
    """vLLM merges a slow reader's deltas field by field, and does not know ours."""
    stock(merged, next_output, aggregate)
    marks = {new.index: new.safe_sampler for new in next_output.outputs if new.safe_sampler}
    if marks:
        for completion in merged.outputs:
            completion.safe_sampler = marks.get(completion.index, completion.safe_sampler)


class SafeOutputProcessor(OutputProcessor):
    def set_up(self) -> None:
        self.counts = Counter(dict.fromkeys(COUNTERS, 0))
        # False in a server, which passes a mark on only in an HTTP reply of ours.
        self.callers_see_marks = True
        self.canary_ids: set[str] = set()
        self.on_invalid_logits: Callable[[int], None] = lambda engine_rank: None

    @override
    def add_request(self, request: EngineCoreRequest, *args: Any, **kwargs: Any) -> None:
        """vLLM calls this just before it sends the request to the engine."""
        super().add_request(request, *args, **kwargs)
        if reply := current_reply.get():
            if state := self.request_states.get(request.request_id):
                state.safe_sampler_reply = reply
        elif not self.callers_see_marks and request.external_req_id not in self.canary_ids:
            _forbid_repairs(request)

    @override
    def process_outputs(
        self,
        engine_core_outputs: list[EngineCoreOutput],
        engine_core_timestamp: float | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> OutputProcessorOutput:
        failing: list[FailingCollector] = []
        for output in engine_core_outputs:
            if output.num_nans_in_logits:
                self._take_tally(output, failing)
        if self.canary_ids:
            self._process_canaries(engine_core_outputs, engine_core_timestamp)
        result = super().process_outputs(
            engine_core_outputs, engine_core_timestamp, *args, **kwargs
        )
        for collector in failing:
            collector.wake_reader()
        return result

    def _take_tally(self, output: EngineCoreOutput, failing: list[FailingCollector]) -> None:
        if (state := self.request_states.get(output.request_id)) is None:  # Aborted.
            return
        state = adopt(state, MarkingState)
        if output.num_nans_in_logits != state.packed_tally:
            before = state.take_tally(output.num_nans_in_logits)
            for name in *FAULTS, *OUTCOMES, "repaired_steps":
                self._count(name, getattr(state.tally, name) - getattr(before, name))
            if error := state.tally.error:
                self._count(error, 1)
                failing += state.fail(errors.BY_NAME[error](output.stop_reason))
                if error == INVALID_LOGITS and not state.tally.during_weight_update:
                    self.on_invalid_logits(state.tally.engine_rank)
        # vLLM counts a request as corrupted if this is positive, which a healed one is not.
        output.num_nans_in_logits = state.tally.repaired_steps + (
            state.tally.error == INVALID_LOGITS
        )

    def _process_canaries(self, outputs: list[EngineCoreOutput], timestamp: float | None) -> None:
        """Takes them apart from the rest, with request statistics that nobody records."""
        for output in outputs:
            state = self.request_states.get(output.request_id)
            if state is not None and state.external_req_id in self.canary_ids:
                unrecorded = IterationStats() if state.stats else None
                super().process_outputs([output], timestamp, unrecorded)
                # vLLM skips an unknown id. It finds logprobs by position, so none may be removed.
                output.request_id = ""

    def _count(self, name: str, amount: int) -> None:
        if amount > 0:
            self.counts[name] += amount
            COUNTERS[name].inc(amount)


class MarkingState(RequestState):
    """Only a request with a tally is adopted, so that healthy ones pay nothing per token."""

    safe_sampler_reply: Reply | None = None
    packed_tally = 0
    tally = Tally()

    def take_tally(self, packed: int) -> Tally:
        """Returns the one before."""
        before, self.tally, self.packed_tally = self.tally, Tally.unpack(packed), packed
        if (reply := self.safe_sampler_reply) and (mark := self.tally.mark()):
            first_choice = reply.first_choices.get(self.external_req_id, 0)
            reply.marks[first_choice + self.request_index] = mark
        return before

    def fail(self, error: errors.FaultError) -> list[FailingCollector]:
        """The collector to wake. The offline `LLM` has none, and `n > 1` requests share one."""
        if reply := self.safe_sampler_reply:
            reply.error = reply.error or error
        if self.queue is None or isinstance(self.queue, FailingCollector):
            return []
        collector = adopt(self.queue, FailingCollector)
        collector.set_up(error, final_only=self.output_kind == RequestOutputKind.FINAL_ONLY)
        return [collector]

    @override
    def _new_completion_output(self, *args: Any, **kwargs: Any) -> CompletionOutput:
        output = super()._new_completion_output(*args, **kwargs)
        output.safe_sampler = self.tally.mark()
        return output


def _forbid_repairs(request: EngineCoreRequest) -> None:
    if request.sampling_params is not None:
        params = request.sampling_params = copy.copy(request.sampling_params)
        params.extra_args = {**(params.extra_args or {}), NO_REPAIRS: True}
