"""The policy: whether a fault is repaired, retried or ends its request."""

from dataclasses import dataclass, field
from typing import NamedTuple

from vllm_safe_sampler.contract.messages import WhyNoRetry
from vllm_safe_sampler.contract.reports import StepReport, Tally
from vllm_safe_sampler.contract.verdict import Verdict

# Each costs a prefill. A fault that always returns gets only the first.
MAX_RETRIES = 3


class Fault(NamedTuple):
    """The first row of a step that cannot be used."""

    verdict: Verdict
    position: int  # Of the token that the row was to give or to score, counting the prompt.
    good_tokens: int  # How many of this step's tokens come before it.
    why_no_retry: WhyNoRetry | None

    @property
    def retry(self) -> bool:
        """An empty row is the request's own doing, so it would come back."""
        return self.verdict != Verdict.EMPTY and self.why_no_retry is None


def faulty_rows(report: StepReport, length: int) -> list[tuple[Verdict, int, int]]:
    """In order, with the first three fields of a `Fault`."""
    rows = [(verdict, position, 0) for position, verdict in sorted(report.prompt.items())]
    return rows + [(verdict, length + i, i) for i, verdict in enumerate(report.tokens) if verdict]


@dataclass
class History:
    """What has happened to one request."""

    may_repair: bool = True
    may_retry: bool = True
    tally: Tally = field(default_factory=Tally)
    retried_at: int = -1  # Its length in tokens at the last retry.
    outcome: str = ""  # Of the last retry.
    repairs: bool = False  # Its damage has outlasted recomputing.

    def find_fault(self, report: StepReport, length: int) -> Fault | None:
        """Rule on a step of a request that was `length` tokens long before it."""
        for verdict, position, good_tokens in faulty_rows(report, length):
            fault = Fault(verdict, position, good_tokens, self._why_no_retry(length + good_tokens))
            repairable = verdict == Verdict.DAMAGED and self.may_repair and self.may_retry
            if not repairable or (fault.retry and not self.repairs):
                return fault
            if not self.repairs:
                self._begin_repairs(fault)
        return None

    def count_repairs(self, report: StepReport, num_tokens_used: int) -> None:
        used = [*report.prompt.values(), *report.tokens[:num_tokens_used]]
        if self.repairs:
            self.tally.repaired_steps += used.count(Verdict.DAMAGED)

    def count_fault(self, fault: Fault, length: int, inherited: bool) -> None:
        if fault.why_no_retry == WhyNoRetry.RETURNED and fault.verdict != Verdict.EMPTY:
            self._revise_outcome("failed")
        else:
            self.tally.add(fault.verdict.name.lower())
        if fault.retry:
            self.retried_at = length
            # Counted as healed in advance: no tally leaves before the retry has its outcome.
            self.outcome = "inherited" if inherited else "healed"
            self.tally.add(self.outcome)

    def _why_no_retry(self, length: int) -> WhyNoRetry | None:
        if not self.may_retry:
            return WhyNoRetry.UNSAFE
        if length == self.retried_at:
            return WhyNoRetry.RETURNED
        return WhyNoRetry.EXHAUSTED if self.tally.retries >= MAX_RETRIES else None

    def _begin_repairs(self, fault: Fault) -> None:
        self.repairs = True
        if fault.why_no_retry == WhyNoRetry.RETURNED:
            self._revise_outcome("repaired")
        else:
            self.tally.damaged += 1

    def _revise_outcome(self, outcome: str) -> None:
        self.tally.add(self.outcome, -1)
        self.tally.add(outcome)
        self.outcome = outcome
