"""Scans each LoRA adapter as a rank loads it."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from typing_extensions import override
from vllm.lora.worker_manager import WorkerLoRAManager

from vllm_safe_sampler.worker.weights import Finding, scan_lora

if TYPE_CHECKING:
    from vllm.lora.lora_model import LoRAModel
    from vllm.lora.request import LoRARequest

AdapterListener = Callable[["LoRARequest", list[Finding]], None]


class ScanningLoraManager(WorkerLoRAManager):
    _listeners: tuple[AdapterListener, ...] = ()

    def set_up(self, listener: AdapterListener) -> None:
        self._listeners += (listener,)

    @override
    def _load_adapter(self, lora_request: LoRARequest) -> LoRAModel:
        """Reached by `add_lora`, and by a step that loads an adapter on demand."""
        adapter = super()._load_adapter(lora_request)
        findings = scan_lora(adapter)
        for listener in self._listeners:
            listener(lora_request, findings)
        return adapter
