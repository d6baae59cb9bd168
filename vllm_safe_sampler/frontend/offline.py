"""The offline `LLM`: its counts, and what a call does about requests that failed."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from vllm_safe_sampler import settings
from vllm_safe_sampler.contract.messages import ERROR_NAMES
from vllm_safe_sampler.contract.reports import FAULTS, OUTCOMES

# Set during a beam search, which runs the engine once for each token.
beam_step_handler: ContextVar[Callable[[list[Any]], None] | None] = ContextVar("beam", default=None)


class FailedRequestsError(RuntimeError):
    """Raised under policy `strict` once a batch has finished, if any of its requests failed."""

    def __init__(self, message: str, outputs: list[Any], failed_indices: list[int]) -> None:
        super().__init__(message, outputs, failed_indices)  # All in `args`, so that it pickles.
        self.outputs = outputs
        self.failed_indices = failed_indices

    def __str__(self) -> str:
        return self.args[0]


def stats(llm: Any) -> dict[str, Any]:
    """What `/metrics` would show for this `LLM`, and every rank's non-finite weights."""
    counts = getattr(llm.llm_engine.output_processor, "counts", None)
    if counts is None:
        raise ValueError("This LLM runs without the safe sampler, so nothing was counted.")
    pooling = llm.llm_engine.model_config.runner_type == "pooling"
    ranks = [] if pooling else llm.collective_rpc("safe_sampler_findings")
    return {
        "faults": {kind: counts[kind] for kind in FAULTS},
        "retries": {outcome: counts[outcome] for outcome in OUTCOMES},
        "errors": {error: counts[error] for error in ERROR_NAMES},
        "repairs": counts["repaired_steps"],
        "weight_findings": [finding for rank in ranks for finding in rank],
    }


def run_engine(stock: Callable[..., list[Any]], *args: Any, **kwargs: Any) -> list[Any]:
    outputs = stock(*args, **kwargs)
    if (take_step := beam_step_handler.get()) is None:
        return raise_if_strict(outputs, "outputs")
    take_step(outputs)
    return outputs


def raise_if_strict(outputs: list[Any], completions: str) -> list[Any]:
    """Trainers often ignore `finish_reason`, and would learn from a truncated answer."""
    if settings.policy() != settings.Policy.STRICT:
        return outputs
    errors = [first_error(getattr(output, completions)) for output in outputs]
    if failed := [index for index, error in enumerate(errors) if error]:
        first = f"The first, at index {failed[0]}: {errors[failed[0]]}"
        raise FailedRequestsError(
            f"{len(failed)} of {len(outputs)} requests failed. {first}", outputs, failed
        )
    return outputs


def first_error(completions: Any) -> str | None:
    if not isinstance(completions, list):  # A pooling output.
        return None
    reasons = (str(it.stop_reason) for it in completions if it.finish_reason == "error")
    return next((reason for reason in reasons if reason.startswith(ERROR_NAMES)), None)
