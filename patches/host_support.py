"""What the patched engines need beside the rule. scripts/generate-patches copies it into the diffs.

It runs there on Python 3.8 and torch 2.0. These engines wait for the device at every step anyway.
"""

from __future__ import annotations

import json
from collections.abc import AsyncIterator

import torch

from vllm_safe_sampler.contract.verdict import Verdict
from vllm_safe_sampler.sampling.reference import guard, is_huge, recentred, recheck


def judge(logits: torch.Tensor) -> list[Verdict]:
    """`guard`, at the price of one read when all is well: only a healthy row's peak is finite."""
    if logits.amax(dim=-1).isfinite().all():
        return [Verdict.HEALTHY] * len(logits)
    return [Verdict(verdict) for verdict in guard(logits).tolist()]


def judge_processed(logits: torch.Tensor, verdicts: list[Verdict]) -> list[Verdict]:
    """`recheck` of every row before the softmax, likewise at the price of one read."""
    if not any(verdicts) and _is_ordinary(logits.amax(dim=-1)):
        return verdicts
    found = torch.tensor(verdicts, dtype=torch.int32, device=logits.device)
    recheck(logits, found, torch.ones_like(found, dtype=torch.bool))
    return [Verdict(verdict) for verdict in found.tolist()]


def divide_by_temperature(logits: torch.Tensor, temperature: float | torch.Tensor) -> torch.Tensor:
    """Divide in place. A row that would be huge or overflow is recentred first."""
    peak = logits.amax(dim=-1, keepdim=True)
    scaled_peak = peak / temperature
    if _is_ordinary(scaled_peak) and torch.as_tensor(temperature).isfinite().all():
        return logits.div_(temperature)
    scaled = torch.where(is_huge(scaled_peak), recentred(logits, peak), logits) / temperature
    # NaN here is the temperature's doing, and must not be blamed on the model.
    return logits.copy_(scaled.masked_fill(scaled.isnan(), -torch.inf))


def _is_ordinary(peaks: torch.Tensor) -> bool:
    return not (peaks.isnan() | is_huge(peaks)).any()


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
