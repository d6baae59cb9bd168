"""Scans weights after they change, and remembers what it found."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING

from vllm_safe_sampler.attach.seams import adopt, logger
from vllm_safe_sampler.worker.weights import Finding, scan_model

if TYPE_CHECKING:
    from vllm.lora.request import LoRARequest
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

    from vllm_safe_sampler.worker.adapters import AdapterListener

# A trainer sends an update in many calls, and nothing marks the last.
QUIET_SECONDS = 1.0
# Nothing tells of a cure that is written in place, so findings are checked again, 1% of the time.
PAUSE_PER_SECOND_SCANNED = 100


def watch_adapters(runner: GPUModelRunner, listener: AdapterListener) -> None:
    """Scan each adapter that the runner loads from now on, and tell `listener` what is in it."""
    if runner.lora_config:
        # Not at the top: only a server with --enable-lora needs vLLM's names for it.
        from vllm_safe_sampler.worker.adapters import ScanningLoraManager

        adopt(runner.lora_manager, ScanningLoraManager).set_up(listener)


class WeightFindings:
    def __init__(self, runner: GPUModelRunner, rank: int) -> None:
        self._runner, self._rank = runner, rank
        self._in_model: list[str] = []
        self._in_adapters: dict[int, list[str]] = {}
        self._changed_at = self._trusted_until = 0.0
        self.has_changed = False  # Since the last scan.
        self.version = 0
        self._wall_clock_at_change = 0.0
        self._reloaded_at: dict[int, float] = {}  # For each adapter that has ever been loaded.
        watch_adapters(runner, self._note_adapter)

    def current(self) -> list[str]:
        """What the last scan found, and the findings in the adapters that are loaded now."""
        return self._in_model + [
            line for lines in self._loaded_adapters().values() for line in lines
        ]

    def note_change(self) -> None:
        self.has_changed, self._changed_at = True, time.monotonic()
        self.version += 1
        self._wall_clock_at_change = time.time()

    def changed_at(self, adapter_id: int) -> float:
        """When the model or that adapter may last have changed, by the wall clock."""
        return max(self._wall_clock_at_change, self._reloaded_at.get(adapter_id, 0))

    def forget(self) -> None:
        self._in_model = []

    def scan_if_in_doubt(self) -> None:
        """Before findings are shown, so that none is stale."""
        if self.has_changed or self._in_model:
            self.scan()

    def scan_if_due(self) -> None:
        if self.has_changed:
            if time.monotonic() >= self._changed_at + QUIET_SECONDS:
                self.scan()
        elif self._in_model and time.monotonic() >= self._trusted_until:
            self.scan()

    def scan(self) -> None:
        start, before = time.monotonic(), set(self._in_model)
        self._in_model = self._lines(scan_model(self._runner.get_model()), "the model")
        if (draft := self._runner.get_draft_model()) is not None:
            self._in_model += self._lines(scan_model(draft), "the draft model")
        _log([line for line in self._in_model if line not in before])
        if before and not self._in_model:
            logger.info("safe sampler: the weights on rank %d are finite again", self._rank)
        self.has_changed = False
        self._trusted_until = start + (time.monotonic() - start) * PAUSE_PER_SECOND_SCANNED

    def _note_adapter(self, request: LoRARequest, findings: list[Finding]) -> None:
        was_loaded = request.lora_int_id in self._reloaded_at
        self._reloaded_at[request.lora_int_id] = time.time() if was_loaded else 0
        self._in_adapters = self._loaded_adapters()
        self._in_adapters.pop(request.lora_int_id, None)
        if found := self._lines(findings, f"adapter {request.lora_name!r}"):
            self._in_adapters[request.lora_int_id] = found
            _log(found)

    def _loaded_adapters(self) -> dict[int, list[str]]:
        loaded = self._runner.lora_manager.list_adapters() if self._in_adapters else ()
        return {key: found for key, found in self._in_adapters.items() if key in loaded}

    def _lines(self, findings: list[Finding], owner: str) -> list[str]:
        return [f"rank {self._rank}, {owner}: {finding}" for finding in findings]


def _log(lines: list[str]) -> None:
    for line in lines:
        logger.warning("safe sampler: non-finite weights on %s", line)
