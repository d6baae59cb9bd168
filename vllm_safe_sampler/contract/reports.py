"""What travels one way: a `StepReport` from worker to engine, a `Tally` on to the frontend."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from typing import Any, Self

from vllm_safe_sampler.contract.messages import ERROR_NAMES
from vllm_safe_sampler.contract.verdict import Verdict

FAULTS = ("damaged", "dead", "empty")
OUTCOMES = ("healed", "inherited", "repaired", "failed", "observed")

# A key of `SamplingParams.extra_args`. The frontend sets it where a reply cannot carry a mark.
NO_REPAIRS = "safe_sampler_no_repairs"

Mark = dict[str, int]


@dataclass
class StepReport:
    """One request's rows in one step. Sent only if some row is not healthy."""

    # One for each sampled token, or for a pooling model's output. Rejected drafts and unfinished
    # prefills have none.
    tokens: list[Verdict] = field(default_factory=list)
    # By prompt position, for rows that gave a prompt logprob.
    prompt: dict[int, Verdict] = field(default_factory=dict)
    # No weights have been loaded since a level-2 sleep.
    weights_discarded: bool = False
    # The error's message, if the worker could not take on the request's parameters.
    refusal: str | None = None


def _bits(width: int) -> Any:
    return field(default=0, metadata={"bits": width})


@dataclass
class Tally:
    """One request's running totals, packed into the one integer that vLLM lets us send."""

    # FAULTS. One that returns right after its retry is still the same fault.
    damaged: int = _bits(3)
    dead: int = _bits(3)
    empty: int = _bits(1)
    # Retries, by their OUTCOMES.
    healed: int = _bits(3)
    inherited: int = _bits(3)  # Healed, and the NaN may have been another request's.
    repaired: int = _bits(1)
    failed: int = _bits(1)
    observed: int = _bits(1)  # Policy `observe` did not make it.
    repaired_steps: int = _bits(28)
    error_number: int = _bits(3)  # Which of ERROR_NAMES, from 1.
    engine_rank: int = _bits(16)

    @property
    def retries(self) -> int:
        return sum(getattr(self, outcome) for outcome in OUTCOMES)

    @property
    def error(self) -> str | None:
        return ERROR_NAMES[self.error_number - 1] if self.error_number else None

    @error.setter
    def error(self, name: str) -> None:
        self.error_number = ERROR_NAMES.index(name) + 1

    def add(self, name: str, amount: int = 1) -> None:
        setattr(self, name, getattr(self, name) + amount)

    def pack(self) -> int:
        packed = 0
        for name, width in reversed(_WIDTHS):
            packed = packed << width | min(getattr(self, name), (1 << width) - 1)
        return packed

    @classmethod
    def unpack(cls, packed: int) -> Self:
        values = []
        for _, width in _WIDTHS:
            packed, value = divmod(packed, 1 << width)
            values.append(value)
        return cls(*values)

    def mark(self) -> Mark | None:
        """What the client is told."""
        if self.repaired_steps or self.retries:
            return {"repaired_steps": self.repaired_steps, "retries": self.retries}
        return None


_WIDTHS = [(count.name, count.metadata["bits"]) for count in fields(Tally)]


def total_mark(marks: Iterable[Mark | None]) -> Mark | None:
    """One mark for a reply that several requests have gone into."""
    total: Counter[str] = Counter()
    for mark in marks:
        total.update(mark)
    return dict(total) or None
