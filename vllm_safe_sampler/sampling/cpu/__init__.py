"""The kernels for CPU tensors. Importing this package compiles them, or loads them from disk."""

import ctypes
import os
import struct
import threading
from array import array
from functools import cache

import numpy as np
import torch

from vllm_safe_sampler.contract.verdict import max_repairable_nans
from vllm_safe_sampler.sampling.cpu import job, row, simd
from vllm_safe_sampler.sampling.fused_reference import murmur_key
from vllm_safe_sampler.sampling.rows import RowParams

__all__ = ["fused_sample", "guard", "recheck"]

_FORMATS = {torch.bfloat16: row.BFLOAT16, torch.float16: row.FLOAT16, torch.float32: row.FLOAT32}
_NO_RECHECK = (0, 0)
_NO_SAMPLING = (0,) * 10
_MIN_LOGITS_FOR_THREADS = 1 << 17

_entry_point = job.compile_entry_point()
_pack = struct.Struct(f"{job.NUM_FIELDS}q").pack
_run_here = _entry_point.ctypes

# We borrow torch's OpenMP threads: a second pool would fight them for the cores while they spin.
_openmp = ctypes.CDLL(torch._C.__file__)
_openmp.GOMP_parallel.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
_pause_threads = _openmp.omp_pause_resource_all  # Missed at a fork, it would hang the child.
_this_thread = threading.local()


def _stop_threads() -> None:
    """A forked child would wait forever for the threads that we used. They restart on demand."""
    if vars(_this_thread).pop("has_team", False):
        threads = torch.get_num_threads()
        _pause_threads(1)
        _openmp.omp_set_num_threads(threads)


os.register_at_fork(before=_stop_threads)


def guard(logits: torch.Tensor, flat_is_dead: bool = False) -> torch.Tensor:
    verdicts = torch.from_numpy(np.empty(logits.shape[0], np.int32))
    _run(logits, verdicts, job.GUARD, flat_is_dead, *_NO_RECHECK, *_NO_SAMPLING)
    return verdicts


def recheck(
    logits: torch.Tensor, verdicts: torch.Tensor, masked: torch.Tensor, keep_finite: bool = False
) -> None:
    dense_verdicts, masked = verdicts.contiguous(), masked.contiguous()
    _run(logits, dense_verdicts, job.RECHECK, False, masked.data_ptr(), keep_finite, *_NO_SAMPLING)
    if dense_verdicts is not verdicts:
        verdicts.copy_(dense_verdicts)


def fused_sample(
    logits: torch.Tensor,
    params: RowParams,
    verdicts: torch.Tensor | None = None,
    flat_is_dead: bool = False,
    *,
    in_place: bool = True,
) -> tuple[torch.Tensor, torch.Tensor]:
    """With `in_place` false, an unhealthy row is repaired in a copy."""
    slots, positions, temperature, seeds, top_k, top_p, min_p = params
    num_rows, vocab_size = logits.shape
    tokens = torch.from_numpy(np.empty(num_rows, np.int64))
    token_keys = _token_keys(vocab_size.bit_length())
    mode = job.GUARDED
    if verdicts is None:
        verdicts = torch.from_numpy(np.empty(num_rows, np.int32))
        mode = job.GUARD if in_place else job.GUARD_COPIES
    _run(
        logits,
        verdicts,
        mode,
        flat_is_dead,
        *_NO_RECHECK,
        tokens.data_ptr(),
        token_keys.data_ptr(),
        slots.data_ptr(),
        slots.itemsize,
        positions.data_ptr(),
        temperature.data_ptr(),
        seeds.data_ptr(),
        0 if top_k is None else top_k.data_ptr(),
        0 if top_p is None else top_p.data_ptr(),
        0 if min_p is None else min_p.data_ptr(),
    )
    return tokens, verdicts


@cache
def _token_keys(id_bits: int) -> torch.Tensor:
    """Sized by powers of two, so that whole blocks fit and few tables are ever kept."""
    return murmur_key(torch.arange(max(1 << id_bits, simd.LANES), device="cpu")).int()


def _run(logits: torch.Tensor, verdicts: torch.Tensor, mode: int, *more_fields: int) -> None:
    num_rows, vocab_size = logits.shape
    row_stride, token_stride = logits.stride()
    dense = logits
    if token_stride != 1:
        dense, row_stride = logits.contiguous(), vocab_size

    threaded = num_rows > 1 and num_rows * vocab_size >= _MIN_LOGITS_FOR_THREADS
    threads = torch.get_num_threads() if threaded else 1
    # Several turns for each thread even out slow rows. More would only fight over cache lines.
    rows_per_turn = num_rows // (4 * threads) or 1
    shape = rows_per_turn, num_rows, vocab_size, _FORMATS[logits.dtype], row_stride
    judging = max_repairable_nans(vocab_size), verdicts.data_ptr(), mode
    fields = array("q", _pack(0, *shape, dense.data_ptr(), *judging, *more_fields))
    if threads > 1:
        _this_thread.has_team = True
        _openmp.GOMP_parallel(_entry_point.address, fields.buffer_info()[0], threads, 0)
    else:
        _run_here(fields.buffer_info()[0])

    if dense is not logits and (mode == job.RECHECK or (mode == job.GUARD and verdicts.any())):
        logits.copy_(dense)
