"""Offline beam search, where one failed beam would raise an IndexError for the whole batch."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from vllm.entrypoints.generate.beam_search.utils import BeamSearchOutput

from vllm_safe_sampler.contract.reports import Mark, total_mark
from vllm_safe_sampler.frontend.offline import beam_step_handler, first_error, raise_if_strict

if TYPE_CHECKING:
    from vllm.entrypoints.generate.beam_search.utils import BeamSearchInstance
    from vllm.entrypoints.llm import LLM
    from vllm.outputs import CompletionOutput, RequestOutput


class MarkedBeamSearchOutput(BeamSearchOutput):
    """vLLM's class has slots, and so no room for ours."""

    safe_sampler: Mark | None = None


# A fault in any of a prompt's beams has shaped those that survive, too. vLLM has one instance
# for each prompt, and first steps them in the prompts' order.
_Marks = dict["BeamSearchInstance", list[Mark | None]]
_marks: ContextVar[_Marks] = ContextVar("beam_search_marks")


def beam_search(
    stock: Callable[..., list[BeamSearchOutput]], *args: Any, **kwargs: Any
) -> list[BeamSearchOutput]:
    by_prompt: _Marks = {}
    token = _marks.set(by_prompt)
    try:
        outputs = [MarkedBeamSearchOutput(output.sequences) for output in stock(*args, **kwargs)]
    finally:
        _marks.reset(token)
    for output, marks in zip(outputs, by_prompt.values(), strict=False):
        output.safe_sampler = total_mark(marks)
    return raise_if_strict(outputs, "sequences")


def step(
    stock: Callable[..., bool],
    llm: LLM,
    instances_batch: list[BeamSearchInstance],
    *args: Any,
    **kwargs: Any,
) -> bool:
    faulty: dict[tuple[int, ...], CompletionOutput] = {}  # By the beam's tokens.

    def take_outputs(outputs: list[RequestOutput]) -> None:
        for output in outputs:
            (completion,) = output.outputs
            if first_error([completion]):
                completion.logprobs = None  # vLLM then extends this beam with nothing.
            if completion.safe_sampler or completion.logprobs is None:
                faulty[tuple(output.prompt_token_ids)] = completion

    beams_before = {instance: instance.beams for instance in instances_batch}
    token = beam_step_handler.set(take_outputs)
    try:
        is_done = stock(llm, instances_batch, *args, **kwargs)
    finally:
        beam_step_handler.reset(token)
    for instance, beams in beams_before.items():
        own = [faulty[key] for beam in beams if faulty and (key := tuple(beam.tokens)) in faulty]
        _marks.get().setdefault(instance, []).extend(result.safe_sampler for result in own)
        if error := first_error(own):
            for beam in beams:
                beam.finish_reason, beam.stop_reason = "error", error
            instance.completed, instance.beams = list(beams), []
    return is_done
