"""What a drill finds."""

import json
from dataclasses import asdict, dataclass
from enum import StrEnum
from pathlib import Path
from typing import Self

HOLDS, BROKEN, COULD_NOT_RUN = 0, 1, 2


class DrillError(Exception):
    """The drill cannot run. The text names the cause."""


class NotPlantedError(Exception):
    """One fault cannot be planted in this deployment. The text names the cause."""


class Outcome(StrEnum):
    HELD = "held"
    BROKEN = "broken"
    NOT_PLANTED = "not planted"


@dataclass(frozen=True)
class Launch:
    """What the server's process makes of the user's options, for the drill's process to read."""

    model: str
    num_engines: int
    has_tokenizer: bool
    left_out: list[str]  # Only the options' names, since a value may be a key.

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self)))

    @classmethod
    def load(cls, path: Path) -> Self:
        return cls(**json.loads(path.read_text()))


@dataclass(frozen=True)
class Check:
    """One fault on one data-parallel engine."""

    name: str
    fault: str
    engine: int
    promised: str
    happened: str
    outcome: Outcome


@dataclass(frozen=True)
class Report:
    model: str
    vllm: str
    policy: str
    dtype: str
    num_engines: int
    ranks_per_engine: int
    left_out: list[str]
    checks: list[Check]
    log: str | None = None  # Kept only if something did not hold.

    @property
    def exit_code(self) -> int:
        outcomes = {check.outcome for check in self.checks}
        if Outcome.BROKEN in outcomes:
            return BROKEN
        return HOLDS if outcomes == {Outcome.HELD} else COULD_NOT_RUN
