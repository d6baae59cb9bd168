"""The guard for code that has probabilities and cannot reach the logits."""

import reprlib
import warnings

import torch

from vllm_safe_sampler.contract.verdict import Verdict
from vllm_safe_sampler.sampling import kernels
from vllm_safe_sampler.sampling.memory import as_plain, can_read_values, is_traced, require_dense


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
    traced = is_traced()
    rows = _as_rows(probs, traced)
    if not traced and not kernels.is_gpu(rows.device) and _all_healthy(rows):
        return probs.clone(), probs.new_zeros(probs.shape[:-1], dtype=torch.int32)
    repaired, verdicts = _repair(rows)
    safe = torch.where(verdicts[:, None] == Verdict.HEALTHY.value, rows, repaired)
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
    traced = is_traced()
    if traced and torch.compiler.is_dynamo_compiling():
        eager = torch.compiler.disable(safe_multinomial)
        return eager(input, num_samples, replacement, generator=generator, out=out)
    if traced and not can_read_values():
        raise TypeError(
            "safe_multinomial reads values, which vmap and tracers hide: use sanitize_probs"
        )
    if not _all_healthy(_as_rows(input, traced)):
        input, verdicts = sanitize_probs(input)
        if dead := (verdicts.view(-1) == Verdict.DEAD.value).nonzero()[:, 0].tolist():
            raise DeadRowsError(dead)
        warnings.warn(
            "safe_multinomial repaired probabilities that were NaN, negative or infinite",
            RepairedRowsWarning,
            stacklevel=2,
        )
    if num_samples > 1 and not replacement:
        _require_enough_candidates(input, num_samples)
    return torch.multinomial(input, num_samples, replacement, generator=generator, out=out)


def _require_enough_candidates(probs: torch.Tensor, num_samples: int) -> None:
    """torch would fill the places that are left with entries of probability 0."""
    if short := (probs.count_nonzero(dim=-1).view(-1) < num_samples).nonzero()[:, 0].tolist():
        raise RuntimeError(
            f"no_allowed_token: rows {reprlib.repr(short)} of the probabilities have fewer than "
            f"{num_samples} entries above zero. Draw fewer samples, or with replacement."
        )


def _as_rows(probs: torch.Tensor, traced: bool) -> torch.Tensor:
    if not isinstance(probs, torch.Tensor) or not probs.is_floating_point():
        found = getattr(probs, "dtype", type(probs).__name__)
        raise TypeError(f"probabilities must be a floating-point torch.Tensor, not {found}")
    if probs.dtype.itemsize == 1:
        raise TypeError(f"probabilities must have 16 bits or more, not {probs.dtype}")
    if traced:  # Only torch's own operations will see it.
        require_dense("probabilities", probs)
    else:
        probs = as_plain("probabilities", probs)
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
    verdicts = kernels.guard(logits.clamp_(max=torch.finfo(torch.float32).max))
    verdicts.masked_fill_(has_infinity & (verdicts == Verdict.HEALTHY.value), Verdict.DAMAGED)
    return logits.softmax(dim=1).to(rows.dtype), verdicts
