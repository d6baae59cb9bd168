"""Time per step through the server, beside policy off. Only on a GPU."""

import time
from argparse import Namespace
from collections.abc import Iterator

import torch

from bench.engine import BATCHES, CASES, MODEL, in_confined_process
from bench.report import Table, duration, times

_TOKENS = 8


def run(options: Namespace) -> Iterator[Table]:
    if options.device == "cpu":  # Stock's time would be that of Triton's interpreter.
        return
    ours, stock = (
        in_confined_process(measure, options.device, policy) for policy in ("repair", "off")
    )
    header = ["Requests", "Policy `off`", "Default policy", "Speed-up"]
    rows = [
        [case, duration(stock[case]), duration(ours[case]), times(stock[case] / ours[case])]
        for case in ours
    ]
    yield Table("One step of SmolLM2-135M through the server", header, rows)


def measure() -> dict[str, float]:
    from scripts.harness.server import VLLM_COMMAND, serve

    best = {}
    threads = {"OMP_NUM_THREADS": str(torch.get_num_threads())}
    with serve(MODEL, "--max-model-len=128", command=VLLM_COMMAND, env=threads) as server:
        for name, settings in CASES.items():
            for rows in BATCHES:
                samples = []
                for _ in range(2):
                    start = time.perf_counter()
                    server.complete(["Once upon"] * rows, _TOKENS, ignore_eos=True, **settings)
                    samples.append((time.perf_counter() - start) / _TOKENS)
                best[f"{rows}, {name}"] = min(samples)
    return best
