"""Scales the activations of a loaded model. No weight is read ahead of time, or changed.

With s for `SCALE`, each layer's `x + out(attention(norm(x)))` and `x + down(act(up(norm(x))))` run
on `s * x`. A norm whose epsilon is multiplied by s² gives what it gave before. `out` and `up` get
s times their input and bias, and `act` and `down` pass that factor on.
"""

import functools
import inspect
from typing import Any

import torch
from torch import nn
from vllm import ir
from vllm.model_executor.models.utils import PPMissingLayer

from vllm_safe_sampler.attach.releases import without_quantisation
from vllm_safe_sampler.attach.seams import adopt
from vllm_safe_sampler.float16 import HEADROOM, CannotScaleError
from vllm_safe_sampler.float16.families import Family
from vllm_safe_sampler.float16.linears import SCALE, scale_bias, scale_input

# A checkpoint's remote code or another plugin may give the same name to other arithmetic.
_KNOWN_CODE = ("vllm.", "transformers.models.", "vllm_safe_sampler.")


class ScaledActivation(nn.Module):
    """An activation needs its true input, which may fit only in float32."""

    def __init__(self, stock: nn.Module) -> None:
        super().__init__()
        self.stock = without_quantisation(stock)

    def forward(self, scaled: torch.Tensor, *next_layer: nn.Module) -> torch.Tensor:
        return self.stock(scaled.float().mul_(HEADROOM)).mul_(SCALE).to(scaled.dtype)


class ScaledPostNorm(nn.Module):
    """Its output would have its full size again, and could overflow before we scale it."""

    weight: torch.Tensor

    def set_up(self, weight_offset: float, epsilon: float) -> None:
        self._weight_offset, self._epsilon = weight_offset, epsilon

    def forward(self, scaled: torch.Tensor) -> torch.Tensor:
        gain = (self.weight.float() + self._weight_offset) * SCALE
        return ir.ops.rms_norm(scaled, gain, self._epsilon)


def scale_model(model: nn.Module, family: Family) -> None:
    """After LoRA has wrapped the linear layers, and before the first forward pass is compiled."""
    decoder, layers = _find_layers(model, family)
    for layer in layers:
        if _is_present(layer):
            _scale_layer(layer, family)
    # Token, prompt and image embeddings all enter here. Later pipeline stages get a scaled stream.
    if _is_present(first := layers[0]):
        position = list(inspect.signature(type(first).forward).parameters).index("hidden_states")
        hook = functools.partial(_scale_hidden_states, position - 1)  # Not counting `self`.
        first.register_forward_pre_hook(hook, with_kwargs=True)
    if _is_present(final_norm := _part(decoder, family.final_norm)):
        _scale_epsilon(final_norm)


def _scale_layer(layer: nn.Module, family: Family) -> None:
    for path in family.norms:
        _scale_epsilon(_part(layer, path))
    for path in family.attention_out, family.mlp_in:
        scale_input(_part(layer, path))
    for path in family.attention_out, family.mlp_in, family.mlp_out:
        scale_bias(_part(layer, path))
    layer.set_submodule(family.activation, ScaledActivation(_part(layer, family.activation)))
    for path in family.post_norms:
        norm = _part(layer, path)
        adopt(norm, ScaledPostNorm).set_up(family.weight_offset, _scale_epsilon(norm))


def _scale_epsilon(norm: nn.Module) -> float:
    for name in "variance_epsilon", "eps":
        if hasattr(norm, name):
            setattr(norm, name, epsilon := getattr(norm, name) * SCALE**2)
            return epsilon
    raise CannotScaleError(f"{type(norm).__name__} has no epsilon to scale")


def _scale_hidden_states(
    position: int, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if position < len(args):
        return (*args[:position], args[position] * SCALE, *args[position + 1 :]), kwargs
    return args, {**kwargs, "hidden_states": kwargs["hidden_states"] * SCALE}


def _find_layers(model: nn.Module, family: Family) -> tuple[nn.Module, nn.ModuleList]:
    """The list of decoder layers, after the module that holds it."""
    for decoder in model.modules():
        for child in decoder.children():
            if isinstance(child, nn.ModuleList):
                classes = {type(layer) for layer in child if _is_present(layer)}
                if [cls.__name__ for cls in classes] == [family.layer_class]:
                    if not (origin := classes.pop().__module__).startswith(_KNOWN_CODE):
                        raise CannotScaleError(f"the model's layers are custom code, from {origin}")
                    return decoder, child
    raise CannotScaleError(f"{type(model).__name__} is not built of {family.layer_class}s")


def _is_present(module: nn.Module) -> bool:
    """Whether this pipeline stage holds it."""
    return not isinstance(module, PPMissingLayer)


def _part(owner: nn.Module, path: str) -> nn.Module:
    try:
        return owner.get_submodule(path)
    except AttributeError:
        raise CannotScaleError(f"this {type(owner).__name__} has no {path}") from None
