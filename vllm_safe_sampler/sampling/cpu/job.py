"""The compiled entry point: one C function that every thread runs until no row is left."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numba import carray, cfunc, types

from vllm_safe_sampler.contract import verdict as verdict_module
from vllm_safe_sampler.sampling import reference
from vllm_safe_sampler.sampling.cpu.draw import draw
from vllm_safe_sampler.sampling.cpu.judge import HEALTHY, judge
from vllm_safe_sampler.sampling.cpu.noise import open_stream
from vllm_safe_sampler.sampling.cpu.recentre import is_huge, recentre, recentred_copy
from vllm_safe_sampler.sampling.cpu.row import INFINITY, Row, item_size, maxima_bytes, scan
from vllm_safe_sampler.sampling.cpu.simd import (
    LANES,
    fetch_and_increment,
    free,
    inlined,
    malloc,
    pointer,
)

# The modes of a job.
GUARD = 0  # judge the model's logits and repair them in place
GUARD_COPIES = 1  # the same, but repair a copy of the row
RECHECK = 2  # judge the masked rows again
GUARDED = 3  # the rows have their verdicts already

# Tensors go by address, which is far cheaper than a NumPy view. Address 0 stands for none.
_FIELDS = """
    next_turn rows_per_turn num_rows vocab_size format row_stride
    logits max_nans verdicts mode flat_is_dead masked keep_finite
    tokens token_keys slots slot_size positions temperature seeds top_k top_p min_p
"""
_JOB = np.dtype([(name, np.int64) for name in _FIELDS.split()])
NUM_FIELDS = len(_FIELDS.split())
_ONE = np.float32(1)


@inlined
def _work(address: int, job: Any) -> None:
    scratch = malloc(4 * LANES + maxima_bytes(job.vocab_size))
    while True:
        first = fetch_and_increment(address) * job.rows_per_turn
        if first >= job.num_rows:
            break
        for index in range(first, min(first + job.rows_per_turn, job.num_rows)):
            if job.mode != RECHECK or pointer(job.masked, np.uint8)[index]:
                _process(job, index, scratch)
    free(scratch)


@inlined
def _process(job: Any, index: int, scratch: int) -> None:
    start = job.logits + index * job.row_stride * item_size(job.format)
    row = Row(start, job.vocab_size, job.format, scratch, scratch + 4 * LANES)
    top = scan(row)
    if job.mode == GUARD_COPIES and (job.flat_is_dead or not np.isfinite(top)):
        row = _copy(row)
    if job.mode != GUARDED:
        verdicts, from_model = pointer(job.verdicts, np.int32), job.mode != RECHECK
        verdict = HEALTHY if from_model else np.int64(verdicts[index])
        verdicts[index], top = judge(row, top, verdict, from_model, job.max_nans, job.flat_is_dead)
    if job.mode == RECHECK and (top == INFINITY if job.keep_finite else is_huge(top, _ONE)):
        recentre(row, top)
    if job.tokens:
        pointer(job.tokens, np.int64)[index] = _draw(job, index, row, top)
    if row.start != start:
        free(row.start)


@inlined
def _copy(row: Row) -> Row:
    size = row.size * item_size(row.format)
    start = malloc(size)
    for byte in range(size):
        pointer(start, np.uint8)[byte] = pointer(row.start, np.uint8)[byte]
    return Row(start, row.size, row.format, row.tail, row.maxima)


@inlined
def _draw(job: Any, index: int, row: Row, top: np.float32) -> int:
    wide = job.slot_size == 8
    slot = pointer(job.slots, np.int64)[index] if wide else pointer(job.slots, np.int32)[index]
    seed, position = pointer(job.seeds, np.int64)[slot], pointer(job.positions, np.int64)[index]
    temperature = pointer(job.temperature, np.float32)[slot]
    copied = temperature > 0 and np.isfinite(top) and is_huge(top, temperature)
    if copied:
        row = recentred_copy(row, top)
        top = scan(row)
    token = draw(
        row,
        top,
        temperature,
        open_stream(seed, position, job.token_keys),
        pointer(job.top_k, np.int32)[slot] if job.top_k else row.size,
        pointer(job.top_p, np.float32)[slot] if job.top_p else _ONE,
        pointer(job.min_p, np.float32)[slot] if job.min_p else np.float32(0),
    )
    if copied:
        free(row.start)
    return token


def _entry_point(sources: str) -> Callable:
    def run(job: Any) -> None:
        # numba's cache watches this file alone, but its key includes the closure.
        _ = sources
        fields = carray(job, 1, _JOB)
        _work(np.int64(fields.ctypes.data), fields[0])

    return run


def compile_entry_point() -> Any:
    """Compiles once for each machine and version of the sources, and loads from disk after that."""
    files = sorted(Path(__file__).parent.glob("*.py"))
    files += [Path(verdict_module.__file__), Path(reference.__file__)]
    run = _entry_point(hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest())
    signature = types.void(types.voidptr)
    try:
        return cfunc(signature, cache=True, error_model="numpy")(run)
    except Exception:  # The cache cannot be written, or what it holds cannot be unpickled.
        return cfunc(signature, error_model="numpy")(run)
