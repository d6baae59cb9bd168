"""The weight scan and the zeroing of new KV blocks, in a running engine."""

import os
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

import torch

from bench.engine import MODEL, in_confined_process
from bench.report import Table, duration, times
from bench.timing import race


def run(options: Namespace) -> Iterator[Table]:
    rows = [
        [name, duration(ours), duration(floor), times(ours / floor)]
        for name, (ours, floor) in in_confined_process(measure, options.device).items()
    ]
    yield Table("Upkeep on SmolLM2-135M", ["Work", "Time", "Bare read or fill", "Ratio"], rows)


def measure() -> dict[str, list[float]]:
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    from vllm import LLM

    return LLM(MODEL, max_model_len=128, dtype="bfloat16").collective_rpc(_on_worker)[0]


def _on_worker(wrapper: Any) -> dict[str, list[float]]:
    from vllm_safe_sampler.worker.weights import scan_model

    runner = wrapper.worker.model_runner
    model, device = runner.get_model(), runner.device.type
    weights = [it.data.view(torch.int16) for it in model.parameters()]
    scan = {"ours": lambda _: scan_model(model), "read": lambda _: [it.amax() for it in weights]}
    zero = {
        "ours": lambda _: runner.kv_block_zeroer.zero_block_ids([1]),
        "fill": lambda _: [cache[1].zero_() for cache in runner.kv_caches],
    }
    return {
        "Scanning the weights": list(race(scan, device, seconds=1).values()),
        f"Zeroing one block of {runner.cache_config.block_size} tokens": list(
            race(zero, device).values()
        ),
    }
