"""The Python that each launch runs on the host, beside that of stock vLLM's cheapest sampling.

It needs no GPU. Triton reads TRITON_INTERPRET on import, so a child process does the timing.
"""

import json
import os
import subprocess
import sys
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

import torch

from bench.inputs import SETTINGS, make_params
from bench.report import Table
from bench.timing import race

ROWS, VOCAB_SIZE = 8, 131_072
STOCK = "Stock `gumbel_sample`"


def run(options: Namespace) -> Iterator[Table]:
    scripts = Path(__file__).resolve().parents[1]
    path = os.pathsep.join(filter(None, [str(scripts.parent), os.getenv("PYTHONPATH")]))
    env = {"PYTHONPATH": path, "TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", "bench.launch"]
    best = json.loads(subprocess.check_output(command, cwd=scripts, env=os.environ | env))
    table = Table("Host time of a launch", ["Call", "Time", "Of stock's"])
    for name, seconds in best.items():
        table.rows.append([name, f"{seconds * 1e6:.1f} µs", f"{seconds / best[STOCK]:.2f}x"])
    table.note = (
        f"The kernels are compiled for sm_90 and {ROWS} x {VOCAB_SIZE:,} bfloat16 logits. Triton's "
        "launch runs up to its call into CUDA, which is left out, and tensors are on the CPU."
    )
    yield table


def _measure() -> dict[str, float]:
    from scripts.harness.absent_gpu import pretend
    from scripts.harness.stock_kernels import _load
    from vllm_safe_sampler.sampling import gpu

    pretend(90)
    gumbel_sample = _load("v1/worker/gpu/sample/gumbel.py").gumbel_sample
    logits = torch.zeros(ROWS, VOCAB_SIZE, dtype=torch.bfloat16)
    verdicts, masked = torch.zeros(ROWS, dtype=torch.int32), torch.ones(ROWS, dtype=torch.bool)
    greedy = make_params(logits, temperature=0)
    slots, positions, temperature, seeds = greedy[:4]
    calls = {
        STOCK: lambda _: gumbel_sample(
            logits, slots, temperature, seeds, positions, apply_temperature=False, is_drafting=False
        ),
        "Guard": lambda _: gpu.guard(logits, flat_is_dead=True),
        "Recheck": lambda _: gpu.recheck(logits, verdicts, masked),
    }
    for name, settings in {"greedy": {"temperature": 0}, **SETTINGS}.items():
        params = make_params(logits, **settings)
        calls[f"Fused, {name}"] = lambda _, params=params: gpu.fused_sample(
            logits, params, flat_is_dead=True
        )
    return race(calls, "cpu", seconds=1)


if __name__ == "__main__":
    print(json.dumps(_measure()))
