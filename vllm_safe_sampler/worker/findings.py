"""Scans weights whenever they change, and remembers what it found for later log lines."""

from __future__ import annotations

from typing import TYPE_CHECKING

from vllm_safe_sampler.attach.seams import logger
from vllm_safe_sampler.worker.weights import Finding, scan_model

if TYPE_CHECKING:
    from vllm.lora.request import LoRARequest
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner


class WeightFindings:
    def __init__(self, runner: GPUModelRunner, rank: int) -> None:
        self._runner, self._rank = runner, rank
        self._in_model: list[str] = []
        self._in_adapters: dict[int, list[str]] = {}
        if runner.lora_config:
            from vllm_safe_sampler.worker.adapters import watch_adapters

            watch_adapters(runner, self._note_adapter)
        self.scan_model()

    def current(self) -> list[str]:
        """The findings in whatever is loaded now."""
        return self._in_model + [
            line for lines in self._loaded_adapters().values() for line in lines
        ]

    def scan_model(self) -> None:
        self._in_model = self._report(scan_model(self._runner.get_model()), "the model")
        if (draft := self._runner.get_draft_model()) is not None:
            self._in_model += self._report(scan_model(draft), "the draft model")

    def _note_adapter(self, request: LoRARequest, findings: list[Finding]) -> None:
        self._in_adapters = self._loaded_adapters()
        self._in_adapters.pop(request.lora_int_id, None)
        if found := self._report(findings, f"adapter {request.lora_name!r}"):
            self._in_adapters[request.lora_int_id] = found

    def _loaded_adapters(self) -> dict[int, list[str]]:
        loaded = self._runner.lora_manager.list_adapters() if self._in_adapters else ()
        return {key: found for key, found in self._in_adapters.items() if key in loaded}

    def _report(self, findings: list[Finding], owner: str) -> list[str]:
        lines = [f"rank {self._rank}, {owner}: {finding}" for finding in findings]
        for line in lines:
            logger.warning("safe sampler: non-finite weights on %s", line)
        return lines
