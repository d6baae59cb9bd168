"""The offline `LLM`: what a call does about requests that failed."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from vllm_safe_sampler import settings
from vllm_safe_sampler.contract.messages import ERROR_NAMES

# Set during a beam search, which runs the engine once for each token.
beam_step_handler: ContextVar[Callable[[list[Any]], None] | None] = ContextVar("beam", default=None)
# Set during a pooling call, to collect the messages of its failed requests.
pooling_errors: ContextVar[list[str] | None] = ContextVar("pooling_errors", default=None)


class FailedRequestsError(RuntimeError):
    """Raised once a batch has finished, if a request failed: under `strict`, and for pooling."""

    def __init__(self, message: str, outputs: list[Any], failed_indices: list[int]) -> None:
        super().__init__(message, outputs, failed_indices)  # All in `args`, so that it pickles.
        self.outputs = outputs
        self.failed_indices = failed_indices

    def __str__(self) -> str:
        return self.args[0]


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
        raise failed_requests(outputs, failed, str(errors[failed[0]]))
    return outputs


def failed_requests(outputs: list[Any], failed: list[int], error: str) -> FailedRequestsError:
    first = f"The first, at index {failed[0]}: {error}"
    return FailedRequestsError(
        f"{len(failed)} of {len(outputs)} requests failed. {first}", outputs, failed
    )


def first_error(completions: Any) -> str | None:
    if not isinstance(completions, list):  # A pooling output.
        return None
    reasons = (str(it.stop_reason) for it in completions if it.finish_reason == "error")
    return next((reason for reason in reasons if reason.startswith(ERROR_NAMES)), None)
