"""Prometheus metrics. Not named `vllm:`, because vLLM unregisters those as it starts."""

from prometheus_client import Counter, Gauge

from vllm_safe_sampler.contract.messages import ERROR_NAMES
from vllm_safe_sampler.contract.reports import FAULTS, OUTCOMES

_faults = Counter("safe_sampler_faults", "Faulty rows of logits, by verdict.", ["kind"])
_retries = Counter("safe_sampler_retries", "Requests recomputed, by outcome.", ["outcome"])
_errors = Counter("safe_sampler_errors", "Requests ended, by error.", ["error"])
_repairs = Counter("safe_sampler_repairs", "Rows that were used with their NaN tokens banned.")

# By the name of the count, which is a field of `Tally` or an error. All start at zero.
COUNTERS = {
    **{kind: _faults.labels(kind) for kind in FAULTS},
    **{outcome: _retries.labels(outcome) for outcome in OUTCOMES},
    **{error: _errors.labels(error) for error in ERROR_NAMES},
    "repaired_steps": _repairs,
}

CANARY_FAILING = Gauge(
    "safe_sampler_canary_failing",
    "1 while an engine fails the server's own prompts.",
    multiprocess_mode="livemax",
)
