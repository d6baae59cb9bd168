"""Prometheus metrics. Not named `vllm:`, because vLLM unregisters those as it starts."""

import collections
from collections.abc import Iterable

from prometheus_client import Counter, Gauge, Histogram

import vllm_safe_sampler
from vllm_safe_sampler import settings
from vllm_safe_sampler.contract.audits import Audit, Outcome, Skip
from vllm_safe_sampler.contract.messages import ERROR_NAMES
from vllm_safe_sampler.contract.reports import FAULTS, OUTCOMES, Tally

_ENGINE = ["model_name", "engine"]  # As on vLLM's own metrics.
_faults = Counter("safe_sampler_faults", "Faulty rows of logits, by verdict.", [*_ENGINE, "kind"])
_retries = Counter(
    "safe_sampler_retries", "Requests recomputed, by outcome.", [*_ENGINE, "outcome"]
)
_errors = Counter("safe_sampler_errors", "Requests ended, by error.", [*_ENGINE, "error"])
_repairs = Counter("safe_sampler_repairs", "Rows used with their NaN tokens banned.", _ENGINE)
_audits = Counter("safe_sampler_audits", "Requests audited, by outcome.", [*_ENGINE, "outcome"])
_audit_skips = Counter("safe_sampler_audit_skips", "Audits skipped, by why.", [*_ENGINE, "reason"])
_audit_gaps = Histogram(
    "safe_sampler_audit_gap",
    "How far an audited request's logprobs are from its replay's, in nats.",
    _ENGINE,
    buckets=(0.001, 0.01, 0.025, 0.05, 0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 6.4, 12.8),
)

# By the name of the count, such as a field of `Tally` or an error: the metric and its last label.
_COUNTERS: dict[str, tuple[Counter, tuple[str, ...]]] = {
    **{kind: (_faults, (kind,)) for kind in FAULTS},
    **{outcome: (_retries, (outcome,)) for outcome in OUTCOMES},
    **{error: (_errors, (error,)) for error in ERROR_NAMES},
    "repaired_steps": (_repairs, ()),
    **{outcome: (_audits, (outcome,)) for outcome in Outcome},
    **{reason: (_audit_skips, (reason,)) for reason in Skip},
}


def _gauge(name: str, meaning: str, labels: list[str]) -> Gauge:
    # Each API server reads these from the same engines, so the latest reading holds.
    return Gauge(name, meaning, labels, multiprocess_mode="livemostrecent")


_canary_failing = _gauge(
    "safe_sampler_canary_failing", "1 while an engine fails the server's own prompts.", _ENGINE
)
_weight_findings = _gauge(
    "safe_sampler_weight_findings", "Loaded tensors that are not finite, over all ranks.", _ENGINE
)
_info = _gauge("safe_sampler_info", "Always 1.", [*_ENGINE, "version", "policy"])


class Metrics:
    """Those of one `LLM` or `AsyncLLM`."""

    def __init__(self) -> None:
        self.totals = collections.Counter(dict.fromkeys(_COUNTERS, 0))
        self.model_name = ""
        self._ranks: set[int] = set()

    def set_engines(self, ranks: Iterable[int]) -> None:
        """A new engine's series start at zero. One that scaling has removed raises no alarm."""
        before, self._ranks = self._ranks, set(ranks)
        for rank in before ^ self._ranks:
            self.set_status(rank, fails_canary=False, num_findings=0)
            build = vllm_safe_sampler.__version__, settings.policy()
            _info.labels(self.model_name, rank, *build).set(rank in self._ranks)
            for name in _COUNTERS:
                self.count(name, rank, 0)
            if settings.audits():
                _audit_gaps.labels(self.model_name, rank)

    def set_status(self, rank: int, fails_canary: bool, num_findings: int) -> None:
        _canary_failing.labels(self.model_name, rank).set(fails_canary)
        _weight_findings.labels(self.model_name, rank).set(num_findings)

    def count_news(self, tally: Tally, before: Tally) -> None:
        """Of everything but the error."""
        for name in *FAULTS, *OUTCOMES, "repaired_steps":
            if (amount := getattr(tally, name) - getattr(before, name)) > 0:
                self.count(name, tally.engine_rank, amount)

    def count_audits(self, audit: Audit, rank: int, amount: int) -> None:
        for name in filter(None, (audit.outcome, audit.reason)):
            self.count(name, rank, amount)
        if audit.gap is not None:
            gaps = _audit_gaps.labels(self.model_name, rank)
            for _ in range(amount):
                gaps.observe(audit.gap)

    def count(self, name: str, rank: int, amount: int = 1) -> None:
        self.totals[name] += amount
        counter, labels = _COUNTERS[name]
        counter.labels(self.model_name, rank, *labels).inc(amount)
