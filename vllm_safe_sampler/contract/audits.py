"""What an audit finds."""

from enum import StrEnum
from typing import NamedTuple


class Outcome(StrEnum):
    MATCH = "match"
    MISMATCH = "mismatch"
    SKIPPED = "skipped"


class Skip(StrEnum):
    """Why a request could not be compared."""

    LOAD = "load"  # Clients needed the engine.
    WEIGHTS = "weights"  # They may have changed since it began.
    UNSUPPORTED = "unsupported"  # Its mode, its input or its logprobs cannot be replayed.
    NOT_FINITE = "not_finite"  # That is the guard's business.
    UNSTABLE = "unstable"  # Two clean runs of it disagree as well.


class Audit(NamedTuple):
    """Of one completion."""

    outcome: str
    gap: float | None = None  # In nats, between the logprobs as served and as replayed.
    position: int | None = None  # For a mismatch: the first output token that differs.
    reason: str | None = None  # For a skip.


def skipped(reason: Skip, gap: float | None = None) -> Audit:
    return Audit(Outcome.SKIPPED.value, gap, reason=reason.value)
