"""What the patched engines need beside the rule. scripts/generate-patches copies it into the diffs.

It runs there on Python 3.8 and torch 2.0. These engines wait for the device at every step anyway.
"""

from __future__ import annotations

import json
from collections.abc import AsyncIterator

import torch

from vllm_safe_sampler.contract.verdict import Verdict
from vllm_safe_sampler.sampling.reference import guard


def judge(logits: torch.Tensor) -> list[Verdict]:
    """`guard`, at the price of one read when all is well: only a healthy row's peak is finite."""
    if logits.amax(dim=-1).isfinite().all():
        return [Verdict.HEALTHY] * len(logits)
    return [Verdict(verdict) for verdict in guard(logits).tolist()]


def judge_processed(logits: torch.Tensor, verdicts: list[Verdict]) -> list[Verdict]:
    """Judge again before the softmax. What has gone wrong since is the parameters' doing."""
    return [
        max(verdicts[row], min(found, Verdict.EMPTY)) for row, found in enumerate(judge(logits))
    ]


def divide_by_temperature(logits: torch.Tensor, temperature: float | torch.Tensor) -> torch.Tensor:
    """Divide in place. A row that would overflow is shifted first, which its softmax ignores."""
    peak = logits.amax(dim=-1, keepdim=True)
    return logits.sub_(peak.masked_fill((peak / temperature).isfinite(), 0)).div_(temperature)


class SamplingError(RuntimeError):
    """One request could not go on. The message starts with the error's name."""

    def body(self) -> dict[str, object]:
        name = str(self).partition(":")[0]
        kind = "server_error" if self.status == 500 else "invalid_request_error"
        return {"error": {"message": str(self), "type": kind, "param": None, "code": name}}

    @property
    def status(self) -> int:
        return 500 if str(self).startswith("invalid_logits") else 400


async def end_with_error_event(
    events: AsyncIterator[str | bytes], frame: str = "data: {}\n\n"
) -> AsyncIterator[str | bytes]:
    """A stream that has begun cannot change its status, so its last event is the error."""
    try:
        async for event in events:
            yield event
    except SamplingError as error:
        yield frame.format(json.dumps(error.body()))
