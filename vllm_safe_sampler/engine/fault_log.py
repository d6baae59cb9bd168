"""One rate-limited log line for each fault. Users' text is never part of it."""

import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from vllm_safe_sampler.attach.seams import logger

if TYPE_CHECKING:
    from vllm.v1.request import Request

LINES_PER_WINDOW = 10
WINDOW_SECONDS = 10


class FaultLog:
    def __init__(self, weight_findings: Callable[[], list[str]]) -> None:
        self._weight_findings = weight_findings
        self._window_start = -float(WINDOW_SECONDS)
        self._lines = 0
        self._skipped = 0

    def write(self, request: "Request", event: str, model_fault: bool) -> None:
        if (now := time.monotonic()) - self._window_start >= WINDOW_SECONDS:
            self._window_start, self._lines = now, 0
        if self._lines == LINES_PER_WINDOW:
            self._skipped += 1
            return
        notes = self._weight_findings() if model_fault else []
        if self._skipped:
            notes.append(f"{self._skipped} earlier faults were not logged")
        self._lines, self._skipped = self._lines + 1, 0
        # %r, because clients choose request ids and could forge lines with them.
        logger.warning(
            "safe sampler: %s (request %r, prompt length %d, adapter %r)%s",
            event,
            request.request_id,
            request.num_prompt_tokens,
            request.lora_request and request.lora_request.lora_name,
            "".join(f"; {note}" for note in notes),
        )
