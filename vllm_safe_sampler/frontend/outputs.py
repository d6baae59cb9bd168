"""Reads the engine's tallies: counts them, marks their outputs and fails their requests."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from typing_extensions import override
from vllm.outputs import CompletionOutput
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine.output_processor import OutputProcessor, RequestState
from vllm.v1.metrics.stats import IterationStats

from vllm_safe_sampler.attach.seams import adopt
from vllm_safe_sampler.contract.messages import INVALID_OUTPUT, MODEL_ERRORS
from vllm_safe_sampler.contract.reports import NO_REPAIRS, Tally
from vllm_safe_sampler.frontend import errors
from vllm_safe_sampler.frontend.collector import FailingCollector
from vllm_safe_sampler.frontend.metrics import Metrics
from vllm_safe_sampler.frontend.offline import pooling_errors
from vllm_safe_sampler.frontend.reply import Reply, current_reply

if TYPE_CHECKING:
    from vllm.engine.protocol import EngineClient
    from vllm.outputs import PoolingOutput, RequestOutput
    from vllm.v1.engine import EngineCoreOutput, EngineCoreRequest
    from vllm.v1.engine.output_processor import OutputProcessorOutput

CompletionOutput.safe_sampler = None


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
        self.metrics = Metrics()
        # False in a server, which passes a mark on only in an HTTP reply of ours.
        self.callers_see_marks = True
        self.canary_ids: set[str] = set()
        self.on_model_error: Callable[[int], None] = lambda engine_rank: None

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
        marked = [self._take_tally(out) for out in engine_core_outputs if out.num_nans_in_logits]
        if self.canary_ids:
            self._process_canaries(engine_core_outputs, engine_core_timestamp)
        result = super().process_outputs(
            engine_core_outputs, engine_core_timestamp, *args, **kwargs
        )
        for state in dict.fromkeys(marked):
            if state is not None and state.has_failed:
                self._report_failure(state)
        return result

    def _take_tally(self, output: EngineCoreOutput) -> MarkingState | None:
        if (state := self.request_states.get(output.request_id)) is None:  # Aborted.
            return None
        state = adopt(state, MarkingState)
        if output.num_nans_in_logits != state.packed_tally:
            before = state.take_tally(output.num_nans_in_logits)
            self.metrics.count_news(state.tally, before)
        if state.tally.error == INVALID_OUTPUT:
            state.pooling_error = output.stop_reason
        # vLLM counts a request as corrupted if this is positive, which a healed one is not.
        is_dead = state.tally.error in MODEL_ERRORS
        output.num_nans_in_logits = state.tally.repaired_steps + is_dead
        return state

    def _report_failure(self, state: MarkingState) -> None:
        self.metrics.count(str(state.tally.error), state.tally.engine_rank)
        if state.tally.error in MODEL_ERRORS:
            self.on_model_error(state.tally.engine_rank)
        if isinstance(state.queue, FailingCollector):
            state.queue.wake_reader()

    def _process_canaries(self, outputs: list[EngineCoreOutput], timestamp: float | None) -> None:
        """Takes them apart from the rest, with request statistics that nobody records."""
        for output in outputs:
            state = self.request_states.get(output.request_id)
            if state is not None and state.external_req_id in self.canary_ids:
                unrecorded = IterationStats() if state.stats else None
                super().process_outputs([output], timestamp, unrecorded)
                # vLLM skips an unknown id. It finds logprobs by position, so none may be removed.
                output.request_id = ""


class MarkingState(RequestState):
    """Only a request with a tally is adopted, so that healthy ones pay nothing per token."""

    safe_sampler_reply: Reply | None = None
    packed_tally = 0
    tally = Tally()
    has_failed = False
    pooling_error: str | None = None

    def take_tally(self, packed: int) -> Tally:
        """Returns the one before."""
        before, self.tally, self.packed_tally = self.tally, Tally.unpack(packed), packed
        if (reply := self.safe_sampler_reply) and (mark := self.tally.mark()):
            first_choice = reply.first_choices.get(self.external_req_id, 0)
            reply.marks[first_choice + self.request_index] = mark
        return before

    @override
    def _new_completion_output(self, *args: Any, **kwargs: Any) -> CompletionOutput:
        output = super()._new_completion_output(*args, **kwargs)
        output.safe_sampler = self.tally.mark()
        # Only here: a stop string in the good tokens may end a request before its error is read.
        if output.finish_reason == "error" and self.tally.error:
            self._fail(errors.BY_NAME[self.tally.error](output.stop_reason))
        return output

    @override
    def _new_pooling_output(self, *args: Any, **kwargs: Any) -> PoolingOutput:
        """`pooling/` raises for it, once the output reaches its caller."""
        output = super()._new_pooling_output(*args, **kwargs)
        output.safe_sampler = self.tally.mark()
        if self.pooling_error:
            output.safe_sampler_error, self.has_failed = self.pooling_error, True
            if (collected := pooling_errors.get()) is not None:
                collected.append(self.pooling_error)
        return output

    def _fail(self, error: errors.FaultError) -> None:
        self.has_failed = True
        if reply := self.safe_sampler_reply:
            reply.error = reply.error or error
        # The offline `LLM` has no collector, and the choices of one request share theirs.
        if self.queue is not None and not isinstance(self.queue, FailingCollector):
            final_only = self.output_kind == RequestOutputKind.FINAL_ONLY
            adopt(self.queue, FailingCollector).set_up(error, final_only)


def error_of(output: PoolingOutput) -> str | None:
    return getattr(output, "safe_sampler_error", None)


def _forbid_repairs(request: EngineCoreRequest) -> None:
    if request.sampling_params is not None:
        params = request.sampling_params = copy.copy(request.sampling_params)
        params.extra_args = {**(params.extra_args or {}), NO_REPAIRS: True}
