"""Notices each way in which a rank's weights change, and answers the engine's questions."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

from typing_extensions import override
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu_worker import Worker

from vllm_safe_sampler.contract.status import KVCacheOrigin, WeightsStatus
from vllm_safe_sampler.engine.kv_cache import zero_new_blocks
from vllm_safe_sampler.worker.findings import WeightFindings
from vllm_safe_sampler.worker.origin import find_origin
from vllm_safe_sampler.worker.waiting import allowed_to_wait

if TYPE_CHECKING:
    import torch
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.kv_cache_interface import KVCacheConfig


class SafeWorker(Worker):
    """The engine and the frontend call the `safe_sampler_` methods by name."""

    model_runner: ScanningRunner

    def set_up_worker(self, only_observes: bool) -> None:
        self._only_observes = only_observes
        # Reading memory that is asleep kills a CUDA process. verl puts workers to sleep without
        # their engine, so only they know.
        self._asleep: set[str] = set()

    def safe_sampler_wait(self) -> None:
        """Does nothing. A rank answers calls in order, so its earlier steps have then run."""

    def safe_sampler_status(self) -> WeightsStatus:
        findings = self.model_runner.findings
        if can_run := not (self._asleep or self._weight_update_active):
            findings.scan_if_due()
        return WeightsStatus(findings.version, can_run, len(findings.current()))

    def safe_sampler_findings(self, scan_now: bool = False) -> list[str] | None:
        """None if it is to scan, and cannot."""
        findings = self.model_runner.findings
        if "weights" in self._asleep or self._weight_update_active:
            return None if scan_now else findings.current()
        if scan_now:
            findings.scan()
        else:
            findings.scan_if_in_doubt()
        return findings.current()

    def safe_sampler_origin(self, block_ids: list[list[int]], num_tokens: int) -> KVCacheOrigin:
        return find_origin(self.model_runner, self.rank, block_ids, num_tokens)

    def safe_sampler_note_change(self) -> None:
        self.model_runner.findings.note_change()

    @override
    def initialize_from_config(self, kv_cache_config: KVCacheConfig) -> None:
        if not self._only_observes:
            zero_new_blocks(kv_cache_config)  # The engine sees to the scheduler's side.
        super().initialize_from_config(kv_cache_config)

    @override
    def sleep(self, level: int = 1, **kwargs: Any) -> None:
        super().sleep(level, **kwargs)
        self._asleep = {"weights", "kv_cache"}
        if level == 2:
            self.model_runner.note_discarded_weights()

    @override
    def wake_up(self, tags: list[str] | None = None, **kwargs: Any) -> None:
        super().wake_up(tags, **kwargs)
        self._asleep = set() if tags is None else self._asleep.difference(tags)
        self.model_runner.findings.note_change()

    @override
    def finish_weight_update(self, *args: Any, **kwargs: Any) -> Any:
        result = super().finish_weight_update(*args, **kwargs)
        self.model_runner.note_new_weights()
        self.model_runner.findings.scan()
        return result


class ScanningRunner(GPUModelRunner):
    def set_up_scans(self, rank: int) -> None:
        self.weights_discarded = False
        self.findings = WeightFindings(self, rank)
        self._watch_models()

    def note_new_weights(self) -> None:
        self.weights_discarded = False
        self.findings.note_change()

    def note_discarded_weights(self) -> None:
        self.weights_discarded = True
        self.findings.forget()

    @override
    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        self._watch_models()

    @override
    def reload_weights(self, *args: Any, **kwargs: Any) -> None:
        super().reload_weights(*args, **kwargs)
        self.note_new_weights()
        self.findings.scan()

    @override
    def add_requests(self, scheduler_output: SchedulerOutput) -> None:
        """vLLM calls this in every step."""
        if self.findings.has_changed and scheduler_output.total_num_scheduled_tokens:
            # Most trainers stop all requests for an update, so the first new one marks its end.
            with allowed_to_wait():
                if self.req_states.req_id_to_index:
                    self.findings.scan_if_due()
                else:
                    self.findings.scan()
        super().add_requests(scheduler_output)

    def _watch_models(self) -> None:
        for model in self.get_model(), self.get_draft_model():
            if hasattr(model, "load_weights"):
                self._watch(model)
        self.note_new_weights()
        self.findings.scan()

    def _watch(self, model: torch.nn.Module) -> None:
        """verl, TRL and OpenRLHF call the model itself, past every method of the worker."""
        stock = model.load_weights

        @functools.wraps(stock)  # type: ignore[arg-type]
        def load_weights(*args: Any, **kwargs: Any) -> Any:
            try:
                return stock(*args, **kwargs)  # type: ignore[operator]
            finally:
                self.note_new_weights()

        vars(model)["load_weights"] = load_weights
