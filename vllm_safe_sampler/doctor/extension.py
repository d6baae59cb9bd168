"""The doctor's part of each worker: it watches the load, scans the weights and runs the tracer."""

import ast
import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, field
from typing import Any
from unittest import mock

import torch
from vllm.distributed import get_pp_group
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.platforms import current_platform

from vllm_safe_sampler.doctor.results import BadWeight, Layer
from vllm_safe_sampler.doctor.tracer import Sighting, Tracer
from vllm_safe_sampler.worker.weights import Finding, scan_lora, scan_model


@dataclass
class RankNotes:
    has_bfloat16: bool
    bad_weights: list[BadWeight] = field(default_factory=list)
    missing_weights: list[str] | None = None
    weights_beyond_dtype: list[str] = field(default_factory=list)
    sightings: dict[str, Sighting] = field(default_factory=dict)
    layers: dict[str, Layer] = field(default_factory=dict)


class Extension:
    """vLLM mixes this into its worker class."""

    def init_worker_extension(self: Any) -> None:
        self.doctor_notes = RankNotes(torch.bfloat16 in current_platform.supported_dtypes)
        self.load_model = functools.partial(_watched_load, self.load_model, self.doctor_notes)

    def doctor_start(self: Any) -> None:
        """Called once the engine is up, so that its warm-up on dummy data is not traced."""
        runner, notes = self.model_runner, self.doctor_notes
        model, stage = runner.get_model(), get_pp_group().rank_in_group
        notes.bad_weights += _bad_weights(scan_model(model), self.rank, None)
        tracer = self.doctor_tracer = Tracer(model, self.model_config.dtype, self.rank, stage)
        runner.prepare_inputs = functools.partial(tracer.follow, runner.prepare_inputs)
        notes.sightings, notes.layers = tracer.sightings, tracer.layers
        if runner.lora_config:
            load_adapter = runner.lora_manager._load_adapter

            def scanning_load(request: Any) -> Any:
                adapter = load_adapter(request)
                notes.bad_weights += _bad_weights(scan_lora(adapter), self.rank, request.lora_name)
                return adapter

            runner.lora_manager._load_adapter = scanning_load

    def doctor_finish(self: Any) -> RankNotes:
        self.doctor_tracer.stop()
        return self.doctor_notes


def _bad_weights(findings: list[Finding], rank: int, adapter: str | None) -> list[BadWeight]:
    return [
        BadWeight(**asdict(it), rank=rank, adapter=adapter, description=str(it)) for it in findings
    ]


def _watched_load(load: Callable[..., None], notes: RankNotes, *args: Any, **kwargs: Any) -> None:
    load_weights = DefaultModelLoader.load_weights

    def watching(loader: Any, model: Any, model_config: Any) -> None:
        def fill(weights: Iterable[tuple[str, torch.Tensor]]) -> Any:
            loaded = stock_fill(_noting_too_large(weights, model_config.dtype, notes))
            if loaded is not None:
                notes.missing_weights = _missing(loader, model, loaded)
            return loaded

        stock_fill = model.load_weights
        loader.enable_weights_track = False  # It would stop the start-up that we want to see.
        with mock.patch.object(model, "load_weights", fill):
            load_weights(loader, model, model_config)

    with mock.patch.object(DefaultModelLoader, "load_weights", watching):
        load(*args, **kwargs)


def _missing(loader: Any, model: Any, loaded: set[str]) -> list[str]:
    """vLLM's own check at its strictest. By default it overlooks every linear layer."""
    try:
        loader.track_weights_loading(model, set(loaded), quantized=True)
    except ValueError as error:
        return sorted(ast.literal_eval(str(error).partition(": ")[2]))
    return []


def _noting_too_large(
    weights: Iterable[tuple[str, torch.Tensor]], dtype: torch.dtype, notes: RankNotes
) -> Iterator[tuple[str, torch.Tensor]]:
    for name, values in weights:
        narrowed = dtype == torch.float16 and values.dtype in (torch.bfloat16, torch.float32)
        if narrowed and values.numel():
            ends = torch.stack(values.aminmax())
            if ends.isfinite().all() and not ends.to(dtype).isfinite().all():
                notes.weights_beyond_dtype.append(name)
        yield name, values
