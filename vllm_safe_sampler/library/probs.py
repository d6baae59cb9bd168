"""The guard for code that has probabilities and cannot reach the logits."""

import reprlib
import warnings

import torch

from vllm_safe_sampler.contract.verdict import Verdict
from vllm_safe_sampler.sampling.kernels import guard


class DeadRowsError(RuntimeError):
    """Nothing can be drawn from `rows`. A RuntimeError, like the one from torch it replaces."""

    def __init__(self, rows: list[int]) -> None:
        super().__init__(rows)
        self.rows = rows

    def __str__(self) -> str:
        return (
            f"invalid_logits: rows {reprlib.repr(self.rows)} of the probabilities are all zero, or "
            "more than 1% NaN or negative. If the model runs in float16, try bfloat16 or float32."
        )


class RepairedRowsWarning(RuntimeWarning):
    """A draw came from a row that had to be repaired."""


def sanitize_probs(probs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return a copy of `probs` that is safe to sample, and an int32 verdict for each row.

    Healthy rows keep their bits. Damaged rows are renormalised: NaN and negative entries get
    nothing, and +inf entries share all the mass. Dead rows become uniform, so that sampling them
    cannot crash, but their draws mean nothing. The host never waits for the device.
    """
    rows = _as_rows(probs)
    if rows.is_cpu and _all_healthy(rows):
        return probs.clone(), probs.new_zeros(probs.shape[:-1], dtype=torch.int32)
    repaired, verdicts = _repair(rows)
    safe = torch.where(verdicts[:, None] == Verdict.HEALTHY, rows, repaired)
    return safe.view(probs.shape), verdicts.view(probs.shape[:-1])


def safe_multinomial(
    input: torch.Tensor,
    num_samples: int,
    replacement: bool = False,
    *,
    generator: torch.Generator | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """`torch.multinomial`, with the same draws for healthy rows.

    Damaged rows are repaired, with a `RepairedRowsWarning`. Dead rows raise `DeadRowsError`
    before anything is drawn, and the device stays usable.
    """
    if not _all_healthy(_as_rows(input)):
        input, verdicts = sanitize_probs(input)
        if dead := (verdicts.view(-1) == Verdict.DEAD).nonzero()[:, 0].tolist():
            raise DeadRowsError(dead)
        warnings.warn(
            "safe_multinomial repaired probabilities that were NaN, negative or infinite",
            RepairedRowsWarning,
            stacklevel=2,
        )
    return torch.multinomial(input, num_samples, replacement, generator=generator, out=out)


def _as_rows(probs: torch.Tensor) -> torch.Tensor:
    if not isinstance(probs, torch.Tensor) or not probs.is_floating_point():
        found = getattr(probs, "dtype", type(probs).__name__)
        raise TypeError(f"probabilities must be a floating-point torch.Tensor, not {found}")
    if probs.ndim == 0 or probs.shape[-1] == 0:
        raise ValueError(f"probabilities need at least one category, got shape {list(probs.shape)}")
    return probs if probs.ndim == 2 else probs.reshape(-1, probs.shape[-1])


def _all_healthy(rows: torch.Tensor) -> bool:
    """Plain reads, which wait for the device. NaN fails every comparison."""
    if not rows.numel():
        return True
    low, high = rows.aminmax()
    if not (low.item() >= 0 and 0 < high.item() < torch.inf):
        return False
    return rows.shape[0] == 1 or rows.amax(dim=1).min().item() > 0


def _repair(rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    # The logarithm turns the rules for probabilities into those for logits: a negative entry
    # becomes NaN and a zero is masked. Only +inf differs, which is no overflow here.
    wide = rows.detach().to(torch.promote_types(rows.dtype, torch.float32))
    logits = wide.log().float().contiguous()
    has_infinity = logits.isposinf().any(dim=1)
    verdicts = guard(logits.clamp_(max=torch.finfo(torch.float32).max))
    verdicts.masked_fill_(has_infinity & (verdicts == Verdict.HEALTHY), Verdict.DAMAGED)
    return logits.softmax(dim=1).to(rows.dtype), verdicts
