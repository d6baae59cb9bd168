"""The guard alone, beside a bare read of the same logits."""

from argparse import Namespace
from collections.abc import Iterator

import torch

from bench.inputs import grid, kernels_for, make_logits
from bench.report import Table, duration, times
from bench.timing import race

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}


def run(options: Namespace) -> Iterator[Table]:
    table = Table("The guard: time, and in bare reads", ["Logits", *DTYPES])
    worst = 0.0
    for rows, vocab in grid(options.device):
        logits = make_logits("broad", rows, vocab, options.device, torch.float32)
        results = [_measure(logits.to(dtype), options.device) for dtype in DTYPES.values()]
        cells = [f"{duration(guard)}, {times(guard / read)}" for guard, read in results]
        table.rows.append([f"{rows} x {vocab:,}", *cells])
        if rows >= 8:
            worst = max(worst, *(guard / read for guard, read in results))
    table.key_rows = {row[0] for row in [*table.rows[::4], table.rows[-1]]}
    if worst:
        table.note = f"From batch 8 up, the guard costs at most {times(worst)} a bare read."
    yield table


def _measure(logits: torch.Tensor, device: str) -> tuple[float, float]:
    guard, bits = kernels_for(device).guard, logits.view(torch.int16)
    calls = {"guard": lambda _: guard(logits, flat_is_dead=True), "read": lambda _: bits.amax()}
    best = race(calls, device, 1, 0.15)
    return best["guard"], best["read"]
