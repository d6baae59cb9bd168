"""What the runs as served have shown. None of it is text or tokens of a request."""

from dataclasses import dataclass, field

from vllm_safe_sampler.contract.audits import Skip

OPTION, INTERMITTENT, PERSISTENT = "option", "intermittent", "persistent"
NOT_STARTED = "not_started"
HEALED, REPAIRED = "healed", "repaired"


@dataclass(frozen=True)
class Round:
    """Requests that were sent together, and their audits."""

    name: str
    num_requests: int
    largest_batch: int = 0
    cached_tokens: int = 0
    decoded_tokens: int = 0  # Output tokens after each request's first, which a prefill gives.
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    faults: dict[str, str] = field(default_factory=dict)  # By probe: HEALED, REPAIRED or an error.
    matches: int = 0
    mismatches: int = 0
    skipped: dict[str, int] = field(default_factory=dict)  # By reason.
    largest_gap: float | None = None

    @property
    def has_fault(self) -> bool:
        # The guard does not count a NaN in an audit's own replay.
        return bool(self.faults or self.mismatches or Skip.NOT_FINITE in self.skipped)


@dataclass
class Run:
    """One engine."""

    switched_off: list[str]
    on: list[str] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)
    rounds: list[Round] = field(default_factory=list)
    crash: str | None = None
    pools: bool = field(default=False, metadata={"internal": True})
    batches: bool = field(default=True, metadata={"internal": True})

    @property
    def has_fault(self) -> bool:
        return bool(self.crash) or any(round_.has_fault for round_ in self.rounds)


@dataclass(frozen=True)
class Served:
    runs: list[Run]  # The first has the user's own configuration.
    cause: str | None = None
    options: list[str] = field(default_factory=list)  # Switching these off cures the fault.
    unchecked: list[str] = field(default_factory=list)
    refusal: str | None = None
