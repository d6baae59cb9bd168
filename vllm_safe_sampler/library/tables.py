"""Checks the parameters of `sample`, and turns each into a table with one entry a row."""

import reprlib
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from vllm_safe_sampler.sampling import kernels
from vllm_safe_sampler.sampling.memory import as_plain
from vllm_safe_sampler.sampling.rows import RowParams

PerRow = float | Sequence[float] | np.ndarray | torch.Tensor

_FLOAT32_MAX = float(np.finfo(np.float32).max)
_FLOAT32_LEAST = float(np.finfo(np.float32).smallest_subnormal)
_INT32_MAX = 2**31 - 1

# For each parameter: what it must be, in words and as a test that NaN fails.
_RULES: dict[str, tuple[str, Callable[[Any], Any]]] = {
    "temperature": ("a finite number, at least 0", lambda t: (t >= 0) & (t <= _FLOAT32_MAX)),
    "top_k": ("an integer: at least 1, or 0 or -1 for all tokens", lambda k: k >= -1),
    "top_p": ("a number above 0 and at most 1", lambda p: (p > 0) & (p <= 1)),
    "min_p": ("a number from 0 to 1", lambda p: (p >= 0) & (p <= 1)),
    "seed": ("a signed 64-bit integer", lambda seed: seed < 2**63),
}
_INTEGER_TYPES = {"top_k": "int32", "seed": "int64"}


class Tables:
    """Builds the tables of one call. Each is on the host, unless its values are on a GPU."""

    def __init__(self, logits: torch.Tensor) -> None:
        self._rows = logits.shape[0]
        self.for_gpu = kernels.is_gpu(logits.device)
        # For each parameter that was checked on a GPU: which rows have a valid value.
        self.in_range: list[torch.Tensor] = []

    def build(self, temperature: Any, top_k: Any, top_p: Any, min_p: Any, seed: Any) -> RowParams:
        seeds, positions = self._noise_source(seed)
        return RowParams(
            _row_indices(self._rows),
            positions,
            self._table("temperature", temperature),
            seeds,
            None if top_k is None else self._table("top_k", top_k),
            None if top_p is None else self._table("top_p", top_p),
            None if min_p is None else self._table("min_p", min_p),
        )

    def _noise_source(self, seed: Any) -> tuple[torch.Tensor, torch.Tensor]:
        """Seeds and positions. Rows that share one seed are told apart by their position."""
        if seed is None or isinstance(seed, torch.Generator):
            source = "cpu" if seed is None else seed.device
            seeds = torch.empty(self._rows, dtype=torch.int64, device=source)
            seeds.random_(generator=seed)
            return seeds if self.for_gpu else seeds.cpu(), _row_indices(self._rows)
        seeds = self._table("seed", seed)
        per_row = getattr(seed, "ndim", isinstance(seed, Sequence))
        return seeds, torch.zeros_like(seeds) if per_row else _row_indices(self._rows)

    def _table(self, name: str, value: Any) -> torch.Tensor:
        # Checking a scalar takes longer than sampling a short row, and callers repeat theirs.
        if isinstance(value, int | float):
            return _cached_host_table(name, value, self._rows)
        if self.for_gpu and isinstance(value, torch.Tensor) and kernels.is_gpu(value.device):
            return self._gpu_table(name, as_plain(name, value).detach())
        return _host_table(name, value, self._rows)

    def _gpu_table(self, name: str, values: torch.Tensor) -> torch.Tensor:
        """Never reads the values, which would wait for the device."""
        requirement, holds = _RULES[name]
        is_fraction = values.is_floating_point() and name in _INTEGER_TYPES
        if values.numel() and (is_fraction or values.is_complex() or values.dtype == torch.bool):
            raise TypeError(f"{name} must be {requirement}; got a tensor of {values.dtype}")
        _require_shape(name, values.shape, self._rows)
        if name != "seed":  # Any 64 bits will do for a seed.
            values = values.double()
            self.in_range.append(valid := holds(values))
            values = _for_the_kernels(name, values.where(valid, 1), torch.where)  # 1 suits all.
        dtype = getattr(torch, _INTEGER_TYPES.get(name, "float32"))
        return values.to(dtype).expand(self._rows).contiguous()


@lru_cache(maxsize=64)
def _row_indices(rows: int) -> torch.Tensor:
    return torch.arange(rows, device="cpu")


def _host_table(name: str, value: Any, rows: int) -> torch.Tensor:
    values = _checked_values(name, value, rows)
    if name != "seed":
        values = _for_the_kernels(name, values.astype(np.float64), np.where)
    table = np.empty(rows, _INTEGER_TYPES.get(name, "float32"))
    table[:] = values
    return torch.from_numpy(table)


_cached_host_table = lru_cache(maxsize=256, typed=True)(_host_table)


def _for_the_kernels(name: str, values: Any, where: Callable[..., Any]) -> Any:
    """Takes a float64 array or tensor, and the `where` that goes with it."""
    if name == "top_k":
        return where(values > 0, values.clip(max=_INT32_MAX), _INT32_MAX)
    if name == "temperature":  # Rounded to 0 it would be greedy, and never draw among ties.
        return where(values > 0, values.clip(min=_FLOAT32_LEAST), 0)
    return values


def _require_shape(name: str, shape: tuple[int, ...], rows: int) -> None:
    if shape not in ((), (rows,)):
        raise ValueError(
            f"{name} must be a scalar or have one value for each of the {rows} rows; "
            f"got shape {list(shape)}"
        )


def _checked_values(name: str, value: Any, rows: int) -> np.ndarray:
    requirement, holds = _RULES[name]
    try:
        values = np.asarray(_without_tensors(name, value))
    except ValueError:  # a ragged list
        values = np.asarray(None)
    if values.size and values.dtype.kind not in ("iu" if name in _INTEGER_TYPES else "iuf"):
        raise TypeError(f"{name} must be {requirement}; got {reprlib.repr(value)}")
    _require_shape(name, values.shape, rows)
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
