"""Offline beam search, where one failed beam would raise an IndexError for the whole batch."""

from collections.abc import Callable
from typing import Any

from vllm.entrypoints.generate.beam_search.utils import BeamSearchOutput

from vllm_safe_sampler.contract.reports import total_mark
from vllm_safe_sampler.frontend.offline import beam_step_handler, first_error, raise_if_strict


class MarkedBeamSearchOutput(BeamSearchOutput):
    safe_sampler: dict[str, int] | None = None


def beam_search(stock: Callable[..., list[Any]], *args: Any, **kwargs: Any) -> list[Any]:
    faulty_steps = []

    def take_step(steps: list[Any]) -> None:
        for step in steps:
            error, mark = first_error(step.outputs), step.outputs[0].safe_sampler
            if error or mark:
                faulty_steps.append((step.prompt_token_ids, error, mark))
            if error:
                step.outputs[0].finish_reason = "abort"  # For this, stock ends only that prompt.

    token = beam_step_handler.set(take_step)
    try:
        outputs = stock(*args, **kwargs)
    finally:
        beam_step_handler.reset(token)
    return raise_if_strict([_marked(output, faulty_steps) for output in outputs], "sequences")


def _marked(output: Any, faulty_steps: list[Any]) -> MarkedBeamSearchOutput:
    """A fault in any of a prompt's beams has shaped those that survive, too."""
    marks = []
    for tokens, error, mark in faulty_steps:
        beams = [beam for beam in output.sequences if _continues_prompt_of(beam, tokens)]
        marks.append(mark if beams else None)
        for beam in beams:
            if error and beam.finish_reason == "abort":
                beam.finish_reason, beam.stop_reason = "error", error
    marked = MarkedBeamSearchOutput(output.sequences)
    marked.safe_sampler = total_mark(marks)
    return marked


def _continues_prompt_of(beam: Any, tokens: list[int]) -> bool:
    prompt = beam.orig_prompt.get("decoder_prompt", beam.orig_prompt)["prompt_token_ids"]
    return tokens[: len(prompt)] == prompt
