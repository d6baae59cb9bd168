"""Compares the Triton kernels with the torch references on the device that will serve.

The rows have the dtype, size and layout of the model's, so a check runs the very binaries
that serving uses, and leaves them compiled.
"""

import logging
from collections.abc import Callable

import torch

from vllm_safe_sampler.contract.verdict import Verdict, max_repairable_nans
from vllm_safe_sampler.sampling import fused_reference, gpu, reference
from vllm_safe_sampler.sampling.rows import RowParams, padded_copy

logger = logging.getLogger(__name__)

_ROUNDING = 1e-4  # Far above float32's error in a score or a mass, and far below a real fault's.
_NO_TOP_K = 2**31 - 1
_MIXES = (  # temperature, top-k, top-p, min-p
    (0.0, _NO_TOP_K, 1.0, 0.0),
    (1.0, _NO_TOP_K, 1.0, 0.0),
    (0.7, _NO_TOP_K, 0.4, 0.0),
    (1.9, 5, 1.0, 0.0),
    (1.4, _NO_TOP_K, 1.0, 0.3),
    (1.3, 40, 0.45, 0.0),
    (1.7, _NO_TOP_K, 0.6, 0.02),
    (1.5, 999, 0.7, 0.001),
)


def guard_agrees(device: torch.device, dtype: torch.dtype, vocab_size: int) -> bool:
    """Whether `guard` and `recheck` work on this device. If not, the reason is logged."""
    return _passes("guard", _check_guard, device, dtype, vocab_size)


def fused_agrees(device: torch.device, dtype: torch.dtype, vocab_size: int) -> bool:
    """Whether `fused_sample` works on this device. If not, the reason is logged."""
    return _passes("fused sampler", _check_fused, device, dtype, vocab_size)


def _passes(
    name: str,
    check: Callable[[torch.Tensor], None],
    device: torch.device,
    dtype: torch.dtype,
    vocab_size: int,
) -> bool:
    try:
        check(_probe_rows(vocab_size).to(device, dtype))
    except Exception:  # Compilers and drivers raise types of their own.
        logger.warning("The Triton %s failed its self-check on %s.", name, device, exc_info=True)
        return False
    return True


def _check_guard(rows: torch.Tensor) -> None:
    for probe, flat_is_dead in (rows, False), (_nearly_flat(rows), True):
        for actual in (_as_from_model(probe), probe.to(torch.float32, copy=True)):
            expected = actual.clone()
            verdicts = gpu.guard(actual, flat_is_dead)
            _require_same("verdicts", verdicts, reference.guard(expected, flat_is_dead))
            _require_same("repaired logits", actual, expected)

    row_numbers = torch.arange(len(rows), dtype=torch.int32, device=rows.device)
    for shift in range(len(Verdict)):
        masked, keep_finite = row_numbers % 5 != shift, shift == 2
        for actual in (_as_from_model(rows), _as_processed(rows)):
            verdicts = (row_numbers + shift) % len(Verdict)
            expected, expected_verdicts = actual.clone(), verdicts.clone()
            gpu.recheck(actual, verdicts, masked, keep_finite)
            reference.recheck(expected, expected_verdicts, masked, keep_finite)
            _require_same("rechecked verdicts", verdicts, expected_verdicts)
            _require_same("rechecked logits", actual, expected)


def _check_fused(rows: torch.Tensor) -> None:
    for shift in range(len(_MIXES)):  # Each row meets each mix.
        _check_fused_step(rows, shift, flat_is_dead=False)
    _check_fused_step(_nearly_flat(rows), 0, flat_is_dead=True)

    # After vLLM's processors: float32, already judged, perhaps with a forced token.
    processed = _as_processed(rows)
    given = rows.new_zeros(len(rows), dtype=torch.int32)
    reference.recheck(processed, given, given == 0)
    filtered = _probe_params(rows, 2)
    for params in (filtered, filtered._replace(top_k=None, top_p=None, min_p=None)):
        tokens, verdicts = gpu.fused_sample(processed.clone(), params, given.clone())
        _require_same("given verdicts", verdicts, given)
        _require_tokens(tokens, processed, params, given)


def _check_fused_step(rows: torch.Tensor, shift: int, flat_is_dead: bool) -> None:
    actual, repaired, params = _as_from_model(rows), rows.clone(), _probe_params(rows, shift)
    tokens, verdicts = gpu.fused_sample(actual, params, None, flat_is_dead)
    _require_same("verdicts", verdicts, reference.guard(repaired, flat_is_dead))
    _require_same("repaired logits", actual, repaired)
    _require_tokens(tokens, repaired, params, verdicts)


def _probe_rows(vocab_size: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)
    rows = 3 * torch.randn(11, vocab_size, generator=generator, dtype=torch.float32, device="cpu")
    scattered = torch.randperm(vocab_size, generator=generator, device="cpu")
    max_nans = max_repairable_nans(vocab_size)
    _, peaked, flat, tied, constant, masked, damaged, dead, overflowed, blank, huge = rows
    peaked.mul_(3)[-1] = peaked.max()
    flat.mul_(0.01).sub_(1)
    tied.div_(4).round_()
    constant.fill_(0.5)
    masked[scattered[30:]] = -torch.inf
    damaged[damaged.topk(max_nans).indices] = torch.nan
    dead[-max_nans - 1 :] = torch.nan
    overflowed[scattered[:2]] = torch.inf
    blank.fill_(-torch.inf)
    huge.round_().clamp_(max=3).mul_(256).add_(59_904)  # Within float16, and huge when cooled.
    return rows


def _nearly_flat(rows: torch.Tensor) -> torch.Tensor:
    """The first of `rows`, then rows on both sides of the rule for flat ones."""
    probe = torch.zeros_like(rows[:6])
    ordinary, zeroed, banned, damaged, dented, narrowed = probe
    ordinary.copy_(rows[0])
    zeroed[::2] = -0.0
    banned.fill_(-2.5)[::3] = -torch.inf
    damaged[0] = torch.nan
    dented[-1] = -1
    narrowed[max_repairable_nans(len(narrowed)) :] = -torch.inf
    return probe


def _probe_params(rows: torch.Tensor, shift: int) -> RowParams:
    num_rows, vocab_size = rows.shape
    temperature, top_k, top_p, min_p = (
        torch.tensor(column, dtype=dtype, device=rows.device)
        for column, dtype in zip(
            zip(*_MIXES, strict=True),
            (torch.float32, torch.int32, torch.float32, torch.float32),
            strict=True,
        )
    )
    numbers = torch.arange(num_rows, device=rows.device)
    return RowParams(
        slots=(numbers + shift) % len(_MIXES),
        positions=1000 * shift + numbers,
        temperature=temperature,
        seeds=(numbers[: len(_MIXES)] - 4) * 0x123456789ABCDEF,
        top_k=top_k.clamp(max=vocab_size),
        top_p=top_p,
        min_p=min_p,
    )


def _as_from_model(rows: torch.Tensor) -> torch.Tensor:
    """A copy whose padding is NaN, so that reading past a row's end shows."""
    return padded_copy(rows, padding=torch.nan)


def _as_processed(rows: torch.Tensor) -> torch.Tensor:
    """A float32 copy, whose last row a bias has moved far from 0."""
    processed = rows.to(torch.float32, copy=True)
    processed[-1] -= 1e9
    return processed


def _require_same(what: str, actual: torch.Tensor, expected: torch.Tensor) -> None:
    torch.testing.assert_close(
        actual, expected, rtol=0, atol=0, equal_nan=True, msg=lambda how: f"Wrong {what}. {how}"
    )


def _require_tokens(
    tokens: torch.Tensor, logits: torch.Tensor, params: RowParams, verdicts: torch.Tensor
) -> None:
    # First, since an index out of range would take the device down.
    _require_same("token range", tokens, tokens.clamp(0, logits.shape[-1] - 1))
    expected, _ = fused_reference.fused_sample(logits, params, verdicts)
    differing = (tokens != expected) & (verdicts < Verdict.EMPTY)
    if differing.any():
        wrong = differing & ~_wins_within_rounding(tokens, logits, params)
        _require_same("tokens", tokens[wrong], expected[wrong])


def _wins_within_rounding(
    tokens: torch.Tensor, logits: torch.Tensor, params: RowParams
) -> torch.Tensor:
    """Whether slightly wider filters keep a token, and nothing in narrower ones clearly beats it.

    It is never so for a greedy row, whose best score is not finite.
    """
    scaled = fused_reference.apply_temperature(logits, params)
    noise = fused_reference.gumbel_noise(
        params.seeds[params.slots], params.positions, logits.shape[-1]
    )

    def scores(widening: float) -> torch.Tensor:
        top_p = None if params.top_p is None else params.top_p + widening * (params.top_p < 1)
        min_p = None if params.min_p is None else params.min_p * (1 - widening)
        widened = params._replace(top_p=top_p, min_p=min_p)
        return fused_reference.apply_filters(scaled, widened) + noise

    own = scores(_ROUNDING).gather(-1, tokens[:, None])[:, 0]
    best = scores(-_ROUNDING).amax(dim=-1)
    return best.isfinite() & (own >= best - _ROUNDING)
