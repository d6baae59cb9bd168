"""transformers' `generate`, with each sequence's fault kept to itself."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from transformers import GenerationMixin

from vllm_safe_sampler.contract.messages import model_fault
from vllm_safe_sampler.contract.verdict import Verdict
from vllm_safe_sampler.library.decoding import BeamGuard, DecodingGuard, TokenGuard
from vllm_safe_sampler.library.faults import explain

UNSUPPORTED = (
    "The safe sampler guards transformers' own sampling, greedy search and beam search. It cannot "
    "guard assisted generation, continuous batching or a custom decoding loop."
)


@dataclass(frozen=True)
class Generation:
    """What `safe_generate` returns. Verdicts and errors are by row of `sequences`."""

    sequences: torch.Tensor  # A failed row holds only padding from its fault on.
    verdicts: list[Verdict]
    errors: dict[int, str]
    output: Any  # What `generate` itself returned, with scores and the like if asked for.


def safe_generate(model: Any, /, *args: Any, **kwargs: Any) -> Generation:
    """Call `model.generate(*args, **kwargs)`, ending only the sequences that cannot go on.

    `model` is a transformers model, or a wrapper that passes `generate` on to one.
    """
    return run_guarded(model.generate, args, kwargs, keep_good_tokens=True)


def run_guarded(
    generate: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    keep_good_tokens: bool,
) -> Generation:
    """Without `keep_good_tokens`, a failed row also loses the tokens from before its fault."""
    if torch.compiler.is_dynamo_compiling():  # The loop is Python. A compiled model stays compiled.
        return torch.compiler.disable(run_guarded)(generate, args, kwargs, keep_good_tokens)
    marker = _Marker(keep_good_tokens)
    processors = [*(kwargs.get("logits_processor") or ()), marker]
    output = generate(*args, **{**kwargs, "logits_processor": processors})
    if not marker.loops:
        raise ValueError(UNSUPPORTED)
    if len(marker.loops) > 1:
        _require_healthy(marker.loops)
    return Generation(_sequences(output), *marker.loops[-1], output)


def is_guarded_call(kwargs: dict[str, Any]) -> bool:
    """Whether these arguments of `generate` come from `run_guarded`."""
    return any(isinstance(each, _Marker) for each in kwargs.get("logits_processor") or ())


class _LoopResult(NamedTuple):
    verdicts: list[Verdict]
    errors: dict[int, str]


def _require_healthy(loops: list[_LoopResult]) -> None:
    """Whisper decodes long audio in pieces, each with its own choice of the batch's rows."""
    if any(any(loop.verdicts) for loop in loops):
        errors = (error for loop in loops for error in loop.errors.values())
        cause = next(errors, model_fault("one step or more", "a few NaN logits") + ".")
        raise RuntimeError(f"{cause} This model decodes in several passes, so the row is unknown.")


def _sequences(output: Any) -> torch.Tensor:
    return getattr(output, "sequences", output)


class _Marker:
    """Travels down as a logits processor, through any wrapper, and asks for a guarded loop.

    transformers puts it after every mask and before the temperature. The guard takes its place.
    """

    def __init__(self, keep_good_tokens: bool) -> None:
        self.keep_good_tokens = keep_good_tokens
        self.loops: list[_LoopResult] = []

    def conclude(self, guard: DecodingGuard, sequences: torch.Tensor) -> None:
        """Takes the loop's own `sequences`: a model's `generate` may go on to cut or copy them."""
        verdicts, positions = guard.conclude(sequences)
        errors = {
            row: explain(verdict, positions[row], guard.model.dtype)
            for row, verdict in enumerate(verdicts)
            if verdict >= Verdict.EMPTY
        }
        if errors and not self.keep_good_tokens:
            guard.blank_failed_rows(sequences)
        self.loops.append(_LoopResult(verdicts, errors))

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        raise ValueError(UNSUPPORTED)


def _guarded(loop: Callable[..., Any], guard_class: type[DecodingGuard]) -> Callable[..., Any]:
    @functools.wraps(loop)
    def guarded_loop(model: Any, *args: Any, **kwargs: Any) -> Any:
        processors = kwargs.get("logits_processor", ())
        for i, marker in enumerate(processors):
            if isinstance(marker, _Marker) and not kwargs["generation_config"].is_assistant:
                guard = guard_class(
                    model, args[0], kwargs["generation_config"], processors[:i], processors[i + 1 :]
                )
                output = guard.run(loop, *args, **kwargs)
                marker.conclude(guard, _sequences(output))
                return output
        return loop(model, *args, **kwargs)

    return guarded_loop


# A logits processor alone is not enough: it runs after transformers' own have hidden the model's
# NaN, and it cannot end a sequence. Calls without a marker pass straight through.
GenerationMixin._sample = _guarded(GenerationMixin._sample, TokenGuard)
GenerationMixin._beam_search = _guarded(GenerationMixin._beam_search, BeamGuard)
