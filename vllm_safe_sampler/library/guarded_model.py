"""Guards a transformers model in place, for pipelines and trainers that call `generate`."""

import copy
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, TypeVar

from torch import nn
from transformers import GenerationMixin

from vllm_safe_sampler.library.generation import UNSUPPORTED, is_guarded_call, run_guarded
from vllm_safe_sampler.library.row_faults import FaultListener, find_faults, tell

Model = TypeVar("Model", bound=nn.Module)

# `generate_batch` starts here, and never reaches `generate`.
_CONTINUOUS_BATCHING = "init_continuous_batching"


def guard_model(model: Model, on_fault: FaultListener | None = None) -> Model:
    """Make `model.generate` end only the rows that cannot go on. Returns the same model.

    A failed row raises `FailedRowsError` once its batch has finished, and a repaired one warns.
    With `on_fault`, each is passed to it instead, and a failed row comes back with no new token.
    A second call only replaces `on_fault`.
    """
    if on_fault is not None and not callable(on_fault):
        raise TypeError(f"on_fault must be callable, not {type(on_fault).__name__}")
    for generator in _generators(model):
        own = vars(generator).get("generate")
        replaced = own.replaced if isinstance(own, _GuardedGenerate) else own
        vars(generator)["generate"] = _GuardedGenerate(generator, replaced, on_fault)
        vars(generator)[_CONTINUOUS_BATCHING] = _refuse
    return model


def unguard_model(model: Model) -> Model:
    """Undo `guard_model`. Returns the same model."""
    for generator in _generators(model):
        if isinstance(own := vars(generator).get("generate"), _GuardedGenerate):
            del vars(generator)["generate"], vars(generator)[_CONTINUOUS_BATCHING]
            if own.replaced is not None:
                vars(generator)["generate"] = own.replaced
    return model


def _generators(model: nn.Module) -> list[nn.Module]:
    """Trainers take wrappers off before they generate, so the guard goes on the model inside."""

    def outermost(module: nn.Module) -> Iterator[nn.Module]:
        if isinstance(module, GenerationMixin):
            yield module
        else:
            for child in module.children():
                yield from outermost(child)

    if isinstance(model, nn.Module) and (found := list(outermost(model))):
        return found
    raise TypeError(
        f"expected a transformers model that can generate, or a module that holds one, not "
        f"{type(model).__name__}. For a pipeline or a trainer, pass its .model."
    )


def _refuse(*args: Any, **kwargs: Any) -> NoReturn:
    raise ValueError(UNSUPPORTED)


class _GuardedGenerate:
    """Stands in one model's `generate`. Unlike a closure, it follows the model into a copy."""

    def __init__(
        self,
        model: nn.Module,
        replaced: Callable[..., Any] | None,
        on_fault: FaultListener | None,
    ) -> None:
        self.model = model
        self.replaced = replaced  # What another library had set on this model, if anything.
        self.on_fault = on_fault

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """`inspect.signature` follows this name."""
        model_class: Any = type(self.model)
        return self.replaced or model_class.generate.__get__(self.model)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_guarded_call(kwargs):  # By `safe_generate`, which tells its own caller.
            return self.__wrapped__(*args, **kwargs)
        # Tokens that stop short would read as a whole answer.
        generation = run_guarded(self.__wrapped__, args, kwargs, keep_good_tokens=False)
        inputs = args[0] if args else kwargs.get("input_ids", kwargs.get("inputs"))
        faults = find_faults(generation, inputs, kwargs.get("attention_mask"))
        tell(faults, generation, self.on_fault)
        return generation.output

    def __deepcopy__(self, memo: dict[int, Any]) -> "_GuardedGenerate":
        """Shares the listener: nobody would hear what a copy of it is told."""
        model, replaced = copy.deepcopy((self.model, self.replaced), memo)
        return _GuardedGenerate(model, replaced, self.on_fault)

    def __getstate__(self) -> dict[str, Any]:
        """A listener cannot follow into a pickle, so the loaded model raises."""
        return {**vars(self), "on_fault": None}
