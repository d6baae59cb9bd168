"""The fused sampler for code that has logits and no engine."""

import reprlib
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from vllm_safe_sampler import settings
from vllm_safe_sampler.sampling import fused_reference, kernels, plain_torch
from vllm_safe_sampler.sampling.memory import as_plain, is_traced
from vllm_safe_sampler.sampling.rows import RowParams

PerRow = float | Sequence[float] | np.ndarray | torch.Tensor

_NATIVE_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_FLOAT32_MAX = float(np.finfo(np.float32).max)
_FLOAT32_LEAST = float(np.finfo(np.float32).smallest_subnormal)
_INT32_MAX = 2**31 - 1

# For each parameter: what it must be, in words and as a test that NaN fails.
_RULES: dict[str, tuple[str, Callable[[np.ndarray], np.ndarray]]] = {
    "temperature": ("a finite number, at least 0", lambda t: (t >= 0) & (t <= _FLOAT32_MAX)),
    "top_k": ("an integer: at least 1, or 0 or -1 for all tokens", lambda k: k >= -1),
    "top_p": ("a number above 0 and at most 1", lambda p: (p > 0) & (p <= 1)),
    "min_p": ("a number from 0 to 1", lambda p: (p >= 0) & (p <= 1)),
    "seed": ("a signed 64-bit integer", lambda seed: seed < 2**63),
}


def sample(
    logits: torch.Tensor,
    temperature: PerRow = 1.0,
    top_k: PerRow | None = None,
    top_p: PerRow | None = None,
    min_p: PerRow | None = None,
    seed: PerRow | torch.Generator | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Draw one token from each row of `logits`, which are left as they are.

    Returns int64 tokens and an int32 `Verdict` for each row. A DAMAGED row's NaN tokens had
    probability 0. A DEAD row's token is a valid id that means nothing: do not use it.

    Each parameter is a scalar or has one value per row. Temperature 0 is greedy. The filters
    apply after the temperature, in vLLM's order: min-p, top-k, top-p.

    `seed` selects the noise, and the same seed always selects the same noise:
    - None or a `torch.Generator`: fresh noise at each call, from torch's CPU generator or that
      one. Use these in a decoding loop, where a fixed seed would favour the same tokens each step.
    - One integer: each row gets noise of its own, decided by the seed and the row's index.
    - One integer per row: a row's token does not depend on the rest of the batch.
    """
    if is_traced():
        if not torch.compiler.is_dynamo_compiling():
            raise TypeError("sample needs plain tensors: call it outside torch.func and tracers")
        return torch.compiler.disable(sample)(logits, temperature, top_k, top_p, min_p, seed)
    logits = _checked(logits)
    rows, device = logits.shape[0], logits.device
    seeds, positions = _noise_source(seed, rows, device)
    params = RowParams(
        _row_indices(rows, device),
        positions,
        _table("temperature", temperature, rows, device),
        seeds,
        None if top_k is None else _table("top_k", top_k, rows, device),
        None if top_p is None else _table("top_p", top_p, rows, device),
        None if min_p is None else _table("min_p", min_p, rows, device),
    )
    backend = kernels.backend(logits.is_cpu)
    if backend is plain_torch:  # It writes to every row.
        return backend.fused_sample(logits.detach().clone(), params)
    if logits.is_cpu:
        return backend.fused_sample(logits, params, in_place=False)
    return _sample_on_gpu(logits.detach(), params)


def _sample_on_gpu(logits: torch.Tensor, params: RowParams) -> tuple[torch.Tensor, torch.Tensor]:
    # The guard repairs in place, and writes only to rows whose maximum is NaN or infinite.
    if not logits.amax(dim=-1).isfinite().all():
        logits = logits.clone()
    if params.top_k is not None:
        params = params._replace(top_k=params.top_k.clamp(max=logits.shape[1]))
    gpu = kernels.backend(is_cpu=False)
    if settings.fused_on_gpu():
        return gpu.fused_sample(logits, params)
    return fused_reference.fused_sample(logits, params, gpu.guard(logits))


def _checked(logits: torch.Tensor) -> torch.Tensor:
    if not isinstance(logits, torch.Tensor) or not logits.is_floating_point():
        found = logits.dtype if isinstance(logits, torch.Tensor) else type(logits).__name__
        raise TypeError(f"logits must be a floating-point torch.Tensor, not {found}")
    logits = as_plain("logits", logits)
    if logits.ndim != 2 or logits.shape[1] == 0:
        raise ValueError(
            f"logits must have shape [rows, vocabulary], with at least one token in the "
            f"vocabulary; got {list(logits.shape)}"
        )
    return logits if logits.dtype in _NATIVE_DTYPES else _as_float32(logits.detach())


def _as_float32(logits: torch.Tensor) -> torch.Tensor:
    if logits.dtype == torch.float64:
        # Under a large common offset, float32 would lose the differences between tokens.
        lowest = torch.finfo(logits.dtype).min
        top = logits.nan_to_num(nan=lowest, posinf=0).amax(dim=-1, keepdim=True)
        logits = logits - top
    return logits.float()


def _noise_source(seed: Any, rows: int, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """Seeds and positions. Rows that share one seed are told apart by their position."""
    if seed is None or isinstance(seed, torch.Generator):
        source = "cpu" if seed is None else seed.device
        seeds = torch.empty(rows, dtype=torch.int64, device=source).random_(generator=seed)
        return seeds.to(device), _row_indices(rows, device)
    seeds = _table("seed", seed, rows, device)
    per_row = getattr(seed, "ndim", isinstance(seed, Sequence))
    return seeds, torch.zeros_like(seeds) if per_row else _row_indices(rows, device)


@lru_cache(maxsize=64)
def _row_indices(rows: int, device: torch.device) -> torch.Tensor:
    return torch.arange(rows, device=device)


def _table(name: str, value: Any, rows: int, device: torch.device) -> torch.Tensor:
    # Checking a scalar takes longer than sampling a short row, and callers repeat theirs.
    build = _cached_table if isinstance(value, int | float) else _build_table
    return build(name, value, rows, device)


def _build_table(name: str, value: Any, rows: int, device: torch.device) -> torch.Tensor:
    values = _checked_values(name, value, rows)
    if name == "top_k":
        values = np.where(values > 0, values.astype(np.float64).clip(max=_INT32_MAX), _INT32_MAX)
    if name == "temperature":  # Rounded to 0 it would be greedy, and never draw among ties.
        values = np.where(values > 0, np.maximum(values, _FLOAT32_LEAST, dtype=np.float64), 0)
    table = np.empty(rows, {"top_k": np.int32, "seed": np.int64}.get(name, np.float32))
    table[:] = values
    return torch.from_numpy(table).to(device)


_cached_table = lru_cache(maxsize=256, typed=True)(_build_table)


def _checked_values(name: str, value: Any, rows: int) -> np.ndarray:
    requirement, holds = _RULES[name]
    try:
        values = np.asarray(_without_tensors(name, value))
    except ValueError:  # a ragged list
        values = np.asarray(None)
    if values.size and values.dtype.kind not in ("iu" if name in ("top_k", "seed") else "iuf"):
        raise TypeError(f"{name} must be {requirement}; got {reprlib.repr(value)}")
    if values.shape not in ((), (rows,)):
        raise ValueError(
            f"{name} must be a scalar or have one value for each of the {rows} rows; "
            f"got shape {list(values.shape)}"
        )
    if not (valid := holds(values)).all():
        row = valid.argmin()
        place = f" for row {row}" if values.ndim else ""
        raise ValueError(f"{name} must be {requirement}; got {values.flat[row]}{place}")
    return values


def _without_tensors(name: str, value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return as_plain(name, value).tolist()
    if isinstance(value, list | tuple) and not set(map(type, value)) <= {int, float}:
        return [_without_tensors(name, item) for item in value]
    return value
