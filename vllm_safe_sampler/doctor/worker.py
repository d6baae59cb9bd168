"""The doctor's part of each worker: it watches the load, scans the weights and runs the tracer."""

import functools
import gc
from dataclasses import asdict, dataclass
from typing import Any

import torch
from typing_extensions import override
from vllm.config import VllmConfig
from vllm.distributed import get_pp_group
from vllm.platforms import current_platform
from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.v1.worker.worker_base import WorkerBase

from vllm_safe_sampler.attach import hooks
from vllm_safe_sampler.attach.seams import adopt
from vllm_safe_sampler.doctor.results import BadWeight, Layer
from vllm_safe_sampler.doctor.tracer import Sighting, Tracer
from vllm_safe_sampler.worker.findings import watch_adapters
from vllm_safe_sampler.worker.weights import Finding, scan_model

_STOCK_WORKER = "safe_sampler_doctor_worker_cls"


@dataclass(frozen=True)
class RankNotes:
    has_bfloat16: bool
    bad_weights: list[BadWeight]
    missing_weights: list[str] | None
    weights_beyond_dtype: list[str]
    sightings: dict[str, Sighting]
    layers: dict[str, Layer]


def use_doctor_workers(config: VllmConfig) -> None:
    """On top of the worker class that the platform or the user has chosen."""
    parallel = config.parallel_config
    config.additional_config = {**config.additional_config, _STOCK_WORKER: parallel.worker_cls}
    parallel.worker_cls = f"{__name__}.{build_worker.__name__}"


def build_worker(vllm_config: VllmConfig, **kwargs: Any) -> "DoctorWorker":
    """vLLM calls this as it would the class. A worker extension could not override the load."""
    stock_class = resolve_obj_by_qualname(vllm_config.additional_config[_STOCK_WORKER])
    gc.freeze()  # vLLM collects garbage many times as it starts, each time through all imports.
    worker = adopt(stock_class(vllm_config=vllm_config, **kwargs), DoctorWorker)
    worker.set_up()
    return worker


class DoctorWorker(WorkerBase):
    """Imports vLLM's layers and runner late: its CPU worker must patch torch before they load."""

    def set_up(self) -> None:
        from vllm_safe_sampler.doctor.loading import LoadWatcher

        hooks.add_stand_ins()  # The weight scan needs them under policy `off` too.
        self._load_watcher = LoadWatcher()
        self._bad_weights: list[BadWeight] = []
        self._tracer: Tracer | None = None

    @override
    def load_model(self, *args: Any, **kwargs: Any) -> None:
        with self._load_watcher.watching():
            super().load_model(*args, **kwargs)

    def doctor_start(self) -> None:
        """Called once the engine is up, so that its warm-up on dummy data is not traced."""
        runner = self.model_runner
        model, stage = runner.get_model(), get_pp_group().rank_in_group
        self._note_bad_weights(scan_model(model), None)
        watch_adapters(runner, lambda lora, found: self._note_bad_weights(found, lora.lora_name))
        self._tracer = Tracer(model, self.model_config.dtype, self.rank, stage)
        runner.prepare_inputs = functools.partial(self._tracer.follow, runner.prepare_inputs)

    def doctor_finish(self) -> RankNotes:
        assert self._tracer is not None
        self._tracer.stop()
        return RankNotes(
            has_bfloat16=torch.bfloat16 in current_platform.supported_dtypes,
            bad_weights=self._bad_weights,
            missing_weights=self._load_watcher.missing_weights,
            weights_beyond_dtype=self._load_watcher.weights_beyond_dtype,
            sightings=self._tracer.sightings,
            layers=self._tracer.layers,
        )

    def _note_bad_weights(self, findings: list[Finding], adapter: str | None) -> None:
        self._bad_weights += [
            BadWeight(**asdict(finding), rank=self.rank, adapter=adapter, description=str(finding))
            for finding in findings
        ]
