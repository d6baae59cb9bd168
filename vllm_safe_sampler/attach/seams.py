"""Attaching to vLLM's objects, and refusing to start where that is not possible."""

import functools
import logging
from typing import TypeVar

from vllm_safe_sampler.attach.inspection import describe_missing

# Under vLLM's logger, so that its handlers and its level apply.
logger = logging.getLogger("vllm.safe_sampler")

T = TypeVar("T")


class UnprotectedError(RuntimeError):
    """Stops a start-up that would serve without the safe sampler."""

    def __str__(self) -> str:
        return (
            f"vllm-safe-sampler cannot protect this engine: {self.args[0]}. "
            "To run without it, set SAFE_SAMPLER_POLICY=off."
        )


def require_names(missing: list[str]) -> None:
    if missing:
        raise UnprotectedError(describe_missing(missing))


def adopt(instance: object, subclass: type[T]) -> T:
    """Turn an object that vLLM built into a `subclass`, on top of whatever class it has.

    vLLM has run its `__init__`, so a subclass with fields of its own has a `set_up` for them.
    """
    if not isinstance(instance, subclass):
        instance.__class__ = _combined(subclass, type(instance))  # type: ignore[arg-type]
    assert isinstance(instance, subclass)
    return instance


@functools.cache
def _combined(subclass: type, base: type) -> type:
    if issubclass(subclass, base):
        return subclass
    return type(f"Safe{base.__name__}", (subclass, base), {})
