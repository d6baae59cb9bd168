"""An offline pooling call finishes its batch and then raises, as a vector has no finish reason."""

from collections.abc import Callable
from typing import Any

import torch

from vllm_safe_sampler.frontend.offline import failed_requests, pooling_errors

# Where `encode`, `embed`, `classify` and `score` put their numbers.
_FIELDS = ("data", "embedding", "probs", "score")


def raise_after_batch(stock: Callable[..., list[Any]], *args: Any, **kwargs: Any) -> list[Any]:
    if pooling_errors.get() is not None:  # `embed` calls `encode`, and its caller wants its type.
        return stock(*args, **kwargs)
    errors: list[str] = []
    token = pooling_errors.set(errors)
    try:
        outputs = stock(*args, **kwargs)
    finally:
        pooling_errors.reset(token)
    if errors:
        # A failed request's output is all NaN, and so is each score that was made from it.
        failed = [index for index, output in enumerate(outputs) if not _is_finite(output.outputs)]
        raise failed_requests(outputs, failed or list(range(len(outputs))), errors[0])
    return outputs


def _is_finite(result: object) -> bool:
    """False for a plugin's own type, which may have been made from any of the requests."""
    values = next((getattr(result, name) for name in _FIELDS if hasattr(result, name)), None)
    is_numeric = isinstance(values, torch.Tensor | list | float)
    return is_numeric and bool(torch.as_tensor(values).isfinite().all())
