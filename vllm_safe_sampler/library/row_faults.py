"""How a guarded model tells of its faults, since `generate`'s caller passes on only tokens."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from vllm_safe_sampler.contract.verdict import Verdict
from vllm_safe_sampler.library.generation import Generation
from vllm_safe_sampler.library.probs import RepairedRowsWarning

_REPAIRED = "the model produced a few NaN logits, and those tokens were banned."


@dataclass(frozen=True)
class RowFault:
    """A row that failed, or that was repaired if its verdict is `DAMAGED`."""

    row: int  # In the sequences of one `generate` call.
    verdict: Verdict
    message: str
    # Without padding, and None unless the input was tokens. It is the user's text, so not for logs.
    prompt_ids: list[int] | None = field(repr=False)

    def __str__(self) -> str:
        return f"row {self.row}: {self.message}"


FaultListener = Callable[[RowFault], object]


class FailedRowsError(RuntimeError):
    """Raised once the batch has finished. A RuntimeError, like the one from torch it replaces."""

    def __init__(self, faults: list[RowFault], generation: Generation) -> None:
        super().__init__()
        self.faults = faults
        self.generation = generation

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.faults, self.generation)

    def __str__(self) -> str:
        failed = [fault for fault in self.faults if fault.verdict >= Verdict.EMPTY]
        return (
            f"{len(failed)} of {len(self.generation.verdicts)} rows failed, first {failed[0]} "
            "To go on without failed rows, pass on_fault to guard_model."
        )


def find_faults(generation: Generation, inputs: Any, attention_mask: Any) -> list[RowFault]:
    """`inputs` and `attention_mask` are what `generate` was given, if anything."""

    def prompt_ids(row: int) -> list[int] | None:
        if not isinstance(inputs, torch.Tensor) or inputs.is_floating_point() or inputs.ndim != 2:
            return None
        prompt = row * len(inputs) // len(generation.verdicts)  # A prompt's rows are neighbours.
        if attention_mask is None or attention_mask.shape != inputs.shape:
            return inputs[prompt].tolist()
        return inputs[prompt][attention_mask[prompt].to(inputs.device, torch.bool)].tolist()

    return [
        RowFault(row, verdict, generation.errors.get(row, _REPAIRED), prompt_ids(row))
        for row, verdict in enumerate(generation.verdicts)
        if verdict != Verdict.HEALTHY
    ]


def tell(faults: list[RowFault], generation: Generation, listener: FaultListener | None) -> None:
    if listener is not None:
        for fault in faults:
            listener(fault)
    elif generation.errors:
        raise FailedRowsError(faults, generation)
    else:
        for fault in faults:
            # `warnings.warn` would show only the first of the repairs that read the same.
            warnings.warn_explicit(str(fault), RepairedRowsWarning, __name__, lineno=0)
