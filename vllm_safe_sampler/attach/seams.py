"""Attaching to vLLM's objects, and refusing to start where that is not possible."""

import logging
from operator import attrgetter
from typing import Any, TypeVar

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


def require(instance: Any, *paths: str) -> None:
    """Fail at start-up, and not at the first fault, if vLLM has moved one of these attributes."""
    for path in paths:
        try:
            attrgetter(path)(instance)
        except AttributeError:
            raise UnprotectedError(f"this vLLM has no {type(instance).__name__}.{path}") from None


def adopt(instance: Any, subclass: type[T], needs: tuple[str, ...] = ()) -> T:
    """Turn an object that vLLM built into a `subclass`, on top of whatever class it has.

    Each method marked `@override`, and each attribute in `needs`, must still be there:
    an override that nothing calls would pass every fault in silence.
    """
    if not isinstance(instance, subclass):
        overrides = [
            name
            for ours in subclass.__mro__
            if ours.__module__.startswith("vllm_safe_sampler") or ours is subclass
            for name, method in vars(ours).items()
            if hasattr(method, "__override__")
        ]
        require(instance, *overrides, *needs)
        instance.__class__ = _combined(subclass, type(instance))
    return instance


def _combined(subclass: type, base: type) -> type:
    if issubclass(subclass, base):
        return subclass
    return type(f"Safe{base.__name__}", (subclass, base), {})
