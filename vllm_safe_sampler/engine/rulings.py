"""The policy: whether a fault is repaired, retried or ends its request."""

from dataclasses import dataclass, field
from typing import NamedTuple

from vllm_safe_sampler.contract.reports import StepReport, Tally
from vllm_safe_sampler.contract.verdict import Verdict

# Each costs a prefill. A fault that always returns gets only the first.
MAX_RETRIES = 3


class Fault(NamedTuple):
    """The first row of a step that cannot be used."""

    verdict: Verdict
    position: int  # Of the token that the row was to give or to score, counting the prompt.
    good_tokens: int  # How many of this step's tokens come before it.
    returned: bool  # The last retry got no further than this.
    retry: bool


@dataclass
class History:
    """What has happened to one request. It is kept on the request, and goes with it."""

    tally: Tally = field(default_factory=Tally)
    retried_at: int = -1  # Its length in tokens at the last retry.
    outcome: str = ""  # Of the last retry.
    repairs: bool = False  # Its damage has outlasted recomputing.

    def find_fault(self, report: StepReport, length: int, strict: bool) -> Fault | None:
        """Rule on a step of a request that was `length` tokens long before it."""
        rows = [(verdict, position, 0) for position, verdict in sorted(report.prompt.items())]
        rows += [(verdict, length + i, i) for i, verdict in enumerate(report.tokens) if verdict]
        for verdict, position, good_tokens in rows:
            returned = length + good_tokens == self.retried_at
            retry = verdict != Verdict.EMPTY and not returned and self.tally.retries < MAX_RETRIES
            fault = Fault(verdict, position, good_tokens, returned, retry)
            if verdict != Verdict.DAMAGED or strict or (retry and not self.repairs):
                return fault
            if not self.repairs:
                self._begin_repairs(returned)
        return None

    def count_repairs(self, report: StepReport, num_tokens_used: int) -> None:
        used = [*report.prompt.values(), *report.tokens[:num_tokens_used]]
        if self.repairs:
            self.tally.repaired_steps += used.count(Verdict.DAMAGED)

    def count_fault(self, fault: Fault, length: int, inherited: bool) -> None:
        if fault.returned and fault.verdict != Verdict.EMPTY:
            self._revise_outcome("failed")
        else:
            self.tally.add(fault.verdict.name.lower())
        if fault.retry:
            self.retried_at = length
            # Counted as healed in advance: no tally leaves before the retry has its outcome.
            self.outcome = "inherited" if inherited else "healed"
            self.tally.add(self.outcome)

    def _begin_repairs(self, returned: bool) -> None:
        self.repairs = True
        if returned:
            self._revise_outcome("repaired")
        else:
            self.tally.damaged += 1

    def _revise_outcome(self, outcome: str) -> None:
        self.tally.add(self.outcome, -1)
        self.tally.add(outcome)
        self.outcome = outcome
