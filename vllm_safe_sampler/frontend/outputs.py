"""Reads the engine's tallies: counts them, and marks the outputs that they belong to."""

from collections import Counter
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from typing_extensions import override
from vllm.outputs import CompletionOutput
from vllm.v1.engine.output_processor import OutputProcessor, RequestOutputCollector, RequestState

from vllm_safe_sampler.attach.seams import adopt
from vllm_safe_sampler.contract.messages import ERROR_NAMES, INVALID_LOGITS
from vllm_safe_sampler.contract.reports import FAULTS, OUTCOMES, Tally
from vllm_safe_sampler.frontend.metrics import COUNTERS

CompletionOutput.safe_sampler = None


@dataclass
class Reply:
    """The engine requests behind one HTTP reply."""

    # By the caller's request id, and the index among that request's `n`.
    marks: dict[tuple[str, int], dict[str, int] | None] = field(default_factory=dict)
    marked: bool = False


current_reply: ContextVar[Reply | None] = ContextVar("safe_sampler_reply", default=None)


def protect_output_processor(
    stock: Callable[..., None], it: Any, *args: Any, **kwargs: Any
) -> None:
    stock(it, *args, **kwargs)
    processor = adopt(it, SafeOutputProcessor, needs=("request_states",))
    processor.counts = Counter(dict.fromkeys(COUNTERS, 0))
    processor.on_invalid_logits = lambda engine_rank: None


def merge_outputs(stock: Callable[..., None], merged: Any, later: Any, aggregate: bool) -> None:
    """vLLM merges a slow reader's deltas field by field, and does not know ours."""
    stock(merged, later, aggregate)
    if marks := {it.index: it.safe_sampler for it in later.outputs if it.safe_sampler}:
        for completion in merged.outputs:
            completion.safe_sampler = marks.get(completion.index, completion.safe_sampler)


class SafeOutputProcessor(OutputProcessor):
    counts: Counter[str]
    on_invalid_logits: Callable[[int], None]

    @override
    def add_request(self, request: Any, *args: Any, **kwargs: Any) -> None:
        super().add_request(request, *args, **kwargs)
        if (reply := current_reply.get()) and (
            state := self.request_states.get(request.request_id)
        ):
            state.reply = reply
            reply.marks.setdefault((state.external_req_id, state.request_index))

    @override
    def process_outputs(self, outputs: list[Any], *args: Any, **kwargs: Any) -> Any:
        for output in outputs:
            if output.num_nans_in_logits:
                self._take_tally(output)
        return super().process_outputs(outputs, *args, **kwargs)

    def _take_tally(self, output: Any) -> None:
        if (state := self.request_states.get(output.request_id)) is None:  # Aborted.
            return
        state = adopt(state, _MarkingState)
        if output.num_nans_in_logits != state.packed_tally:
            tally, before = (
                Tally.unpack(output.num_nans_in_logits),
                Tally.unpack(state.packed_tally),
            )
            for name in *FAULTS, *OUTCOMES, "repaired_steps":
                self._count(name, getattr(tally, name) - getattr(before, name))
            state.packed_tally, state.mark = output.num_nans_in_logits, tally.mark()
            if state.mark and (reply := getattr(state, "reply", None)):
                reply.marks[state.external_req_id, state.request_index] = state.mark
                reply.marked = True
            if output.error is not None and output.error.code in ERROR_NAMES:
                self._count(output.error.code, 1)
                if state.queue is not None:
                    adopt(state.queue, _TokensBeforeError)
                if output.error.code == INVALID_LOGITS and not tally.during_weight_update:
                    self.on_invalid_logits(tally.engine_rank)

    def _count(self, name: str, amount: int) -> None:
        if amount > 0:
            self.counts[name] += amount
            COUNTERS[name].inc(amount)


class _MarkingState(RequestState):
    """Only a request with a tally is adopted, so that healthy ones pay nothing per token."""

    packed_tally = 0
    mark: dict[str, int] | None = None

    @override
    def _new_completion_output(self, *args: Any, **kwargs: Any) -> CompletionOutput:
        output = super()._new_completion_output(*args, **kwargs)
        output.safe_sampler = self.mark
        return output


class _TokensBeforeError(RequestOutputCollector):
    """Stock lets an error replace the good tokens that a slow reader has not yet taken."""

    error: Exception | None = None

    @override
    def put(self, output: Any) -> None:
        if isinstance(output, Exception) and self.output is not None:
            self.error = output
        else:
            super().put(output)

    @override
    def get_nowait(self) -> Any:
        """The reader tries this before it waits."""
        if self.error is not None and self.output is None:
            raise self.error
        return super().get_nowait()
