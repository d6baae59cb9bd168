"""One rate-limited log line for each fault. Users' text is never part of it."""

import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from vllm_safe_sampler.attach.seams import logger
from vllm_safe_sampler.contract.messages import position_name
from vllm_safe_sampler.contract.verdict import Verdict
from vllm_safe_sampler.engine.diagnosis import AskRanks, Diagnosis, RequestKV

if TYPE_CHECKING:
    from vllm.v1.request import Request

LINES_PER_WINDOW = 10
WINDOW_SECONDS = 10


class RateLimitedLog:
    def __init__(self) -> None:
        self._window_start = -float(WINDOW_SECONDS)
        self._lines = 0
        self._skipped = 0

    def write(
        self, request: "Request", event: str, examine: Callable[[], list[str]] = list
    ) -> None:
        if (now := time.monotonic()) - self._window_start >= WINDOW_SECONDS:
            self._window_start, self._lines = now, 0
        if self._lines == LINES_PER_WINDOW:
            self._skipped += 1
            return
        notes = examine()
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


class FaultLog(RateLimitedLog):
    def __init__(self, ask_ranks: AskRanks) -> None:
        super().__init__()
        self._diagnosis = Diagnosis(ask_ranks)

    def fault(
        self,
        request: "Request",
        verdict: Verdict,
        position: int,
        action: str,
        kv: RequestKV,
        lasts: bool,
    ) -> None:
        where = position_name(position, request.num_prompt_tokens)
        row = f"{verdict.name.lower()} row at {where}"
        what = row if request.sampling_params else "output not finite"
        if verdict == Verdict.EMPTY:
            self.write(request, f"{what}, {action}")
        else:
            self.write(request, f"{what}, {action}", lambda: self._diagnosis.notes(kv, lasts))
