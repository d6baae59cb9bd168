"""Makes one of vLLM's linear layers put out a scaled result, however it stores its weights."""

import copy
import functools
from collections.abc import Callable

import torch
from torch import nn
from vllm.model_executor import utils
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod

from vllm_safe_sampler.attach.releases import lora_defers_bias
from vllm_safe_sampler.float16 import HEADROOM, CannotScaleError

SCALE = 1 / HEADROOM
_STATIC_SCALES = {"input_scale", "input_global_scale"}


def scale_input(linear: nn.Module) -> None:
    """On the outside of a LoRA wrapper, so that the adapter's share is scaled too."""
    linear.register_forward_pre_hook(_scale_input)


def scale_bias(linear: nn.Module) -> None:
    """For each layer that gets a scaled input. Refuses one whose result would not follow it."""
    layer: LinearBase = getattr(linear, "base_layer", linear)
    if static := _STATIC_SCALES & utils.kernel_parameters(layer).keys():
        raise CannotScaleError(
            f"{layer.prefix} quantises its input with a fixed {min(static)}, which was calibrated "
            "for unscaled values. Use a checkpoint with weight-only or dynamic quantisation"
        )
    if layer.bias is None:
        return
    if (layer is not linear and lora_defers_bias()) or not _adds_the_given_bias(layer):
        raise CannotScaleError(f"the kernel of {layer.prefix} adds a bias that cannot be scaled")
    # A copy, in case a layer that is not scaled has the same one.
    method = layer.quant_method = copy.copy(layer.quant_method)
    method.apply = functools.partial(_apply_with_scaled_bias, method.apply)


def _scale_input(linear: nn.Module, args: tuple[torch.Tensor]) -> torch.Tensor:
    return args[0] * SCALE


def _apply_with_scaled_bias(
    stock: Callable[..., torch.Tensor],
    layer: LinearBase,
    x: torch.Tensor,
    bias: torch.Tensor | None = None,
) -> torch.Tensor:
    """The bias must go through the kernel, since some, as Marlin, keep it in their own order."""
    return stock(layer, x, None if bias is None else bias * SCALE)


def _adds_the_given_bias(layer: LinearBase) -> bool:
    """Some quantised kernels ignore the argument, and add a copy that they made while loading."""
    if isinstance(layer.quant_method, UnquantizedLinearMethod):
        return True
    # Small, so that the result cannot swamp the bias. Not 0, by which a dynamic scale would divide.
    x = layer.bias.new_full((1, layer.input_size_per_partition), 2**-10, dtype=layer.params_dtype)
    results = (layer.quant_method.apply(layer, x, torch.full_like(layer.bias, n)) for n in (0, 64))
    return not torch.equal(*results)
