"""transformers' `generate`, with each sequence's fault kept to itself."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from transformers import GenerationMixin

from vllm_safe_sampler.contract.verdict import Verdict
from vllm_safe_sampler.library.decoding import BeamGuard, DecodingGuard, TokenGuard
from vllm_safe_sampler.library.faults import explain

_UNSUPPORTED = (
    "safe_generate guards transformers' own sampling, greedy search and beam search. It cannot "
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
    if torch.compiler.is_dynamo_compiling():  # The loop is Python. A compiled model stays compiled.
        return torch.compiler.disable(safe_generate)(model, *args, **kwargs)
    marker = _Marker()
    processors = [*(kwargs.pop("logits_processor", None) or ()), marker]
    output = model.generate(*args, logits_processor=processors, **kwargs)
    if marker.guard is None:
        raise ValueError(_UNSUPPORTED)
    sequences = getattr(output, "sequences", output)
    verdicts, positions = marker.guard.conclude(sequences)
    errors = {
        row: explain(verdict, positions[row], marker.guard.model.dtype)
        for row, verdict in enumerate(verdicts)
        if verdict >= Verdict.EMPTY
    }
    return Generation(sequences, verdicts, errors, output)


class _Marker:
    """Travels down as a logits processor, through any wrapper, and asks for a guarded loop.

    transformers puts it after every mask and before the temperature. The guard takes its place.
    """

    guard: DecodingGuard | None = None

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        raise ValueError(_UNSUPPORTED)


def _guarded(loop: Callable[..., Any], guard_class: type[DecodingGuard]) -> Callable[..., Any]:
    @functools.wraps(loop)
    def guarded_loop(model: Any, *args: Any, **kwargs: Any) -> Any:
        processors = kwargs.get("logits_processor", ())
        for i, marker in enumerate(processors):
            if isinstance(marker, _Marker) and not kwargs["generation_config"].is_assistant:
                marker.guard = guard_class(
                    model, args[0], kwargs["generation_config"], processors[:i], processors[i + 1 :]
                )
                return marker.guard.run(loop, *args, **kwargs)
        return loop(model, *args, **kwargs)

    return guarded_loop


# A logits processor alone is not enough: it runs after transformers' own have hidden the model's
# NaN, and it cannot end a sequence. Calls without a marker pass straight through.
GenerationMixin._sample = _guarded(GenerationMixin._sample, TokenGuard)
GenerationMixin._beam_search = _guarded(GenerationMixin._beam_search, BeamGuard)
