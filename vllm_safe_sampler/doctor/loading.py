"""On a worker: what a checkpoint lacks or holds beyond the dtype, which shows only as it loads."""

import contextlib
from collections.abc import Iterable, Iterator

import torch
from vllm.config import ModelConfig
from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

from vllm_safe_sampler.attach import doctor_releases
from vllm_safe_sampler.doctor.patches import Patches

Weights = Iterable[tuple[str, torch.Tensor]]
_FROM_THE_CONFIG = ".input_scale_ub"  # FBGEMM's FP8 method fills this from its config.


class LoadWatcher:
    def __init__(self) -> None:
        self.missing_weights: list[str] | None = None
        self.weights_beyond_dtype: list[str] = []

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Patches the class, as vLLM builds both its loader and the model inside `load_model`."""
        stock = DefaultModelLoader.load_weights

        def load(loader: DefaultModelLoader, model: torch.nn.Module, config: ModelConfig) -> None:
            loader.enable_weights_track = False  # A missing weight would stop the start-up.
            with Patches() as of_the_model:
                self._watch_model(model, config.dtype, of_the_model)
                stock(loader, model, config)

        with Patches() as patches:
            patches.replace(DefaultModelLoader, "load_weights", load)
            yield

    def _watch_model(self, model: torch.nn.Module, dtype: torch.dtype, patches: Patches) -> None:
        stock = model.load_weights
        layers = {name: layer for name, layer in model.named_modules() if _is_stored(layer)}
        missing_shards = {
            name: doctor_releases.watch_shards(layer, patches.replace)
            for name, layer in layers.items()
        }

        def load_weights(weights: Weights) -> set[str] | None:
            loaded = stock(self._noting_too_large(weights, dtype))  # type: ignore[operator]
            if loaded is not None:  # Some models do not say what they have loaded.
                shards = {
                    f"{name}.{shard}" for name, find in missing_shards.items() for shard in find()
                }
                self.missing_weights = sorted(expected_weights(model).difference(loaded) | shards)
            return loaded

        patches.replace(model, "load_weights", load_weights)

    def _noting_too_large(self, weights: Weights, dtype: torch.dtype) -> Weights:
        for name, values in weights:
            narrowed = dtype == torch.float16 and values.dtype in (torch.bfloat16, torch.float32)
            if narrowed and values.numel():
                ends = torch.stack(values.aminmax())
                if ends.isfinite().all() and not ends.to(dtype).isfinite().all():
                    self.weights_beyond_dtype.append(name)
            yield name, values


def expected_weights(model: torch.nn.Module) -> set[str]:
    """All that a checkpoint must fill. vLLM's own check by default overlooks every linear layer."""
    derived = {
        id(parameter)
        for layer in model.modules()
        if not _is_stored(layer)
        for parameter in layer.parameters()
    }
    return {
        name
        for name, parameter in model.named_parameters()
        if parameter.numel() and id(parameter) not in derived
        if not name.endswith(_FROM_THE_CONFIG)
    }


def _is_stored(layer: torch.nn.Module) -> bool:
    """The KV cache's scales have defaults, and online quantisation makes its own weights."""
    method = getattr(layer, "quant_method", None)
    return not (isinstance(method, BaseKVCacheMethod) or getattr(method, "uses_meta_device", False))
