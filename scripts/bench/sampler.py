"""`SafeSampler` inside a running engine."""

import os
from argparse import Namespace
from collections.abc import Iterator
from typing import Any
from unittest import mock

from bench.engine import BATCHES, CASES, MODEL, in_confined_process
from bench.report import Table, duration
from bench.timing import race

_COLUMNS = ["Fused step", "`SafeSampler.sample`", "`SafeSampler.__call__`"]


def run(options: Namespace) -> Iterator[Table]:
    results = in_confined_process(measure, options.device)
    rows = [[case, *map(duration, best)] for case, best in results.items()]
    yield Table("The sampler on one step of SmolLM2-135M", ["Requests", *_COLUMNS], rows)


def measure() -> dict[str, list[float]]:
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    from vllm import LLM, SamplingParams

    from vllm_safe_sampler.worker.sampler import SafeSampler

    llm, call = LLM(MODEL, max_model_len=128), SafeSampler.__call__
    results = {}

    def timing_call(sampler: Any, logits: Any, batch: Any) -> Any:
        results[f"{len(logits)}, {name}"] = _race(call, sampler, logits, batch)
        return call(sampler, logits, batch)

    with mock.patch.object(SafeSampler, "__call__", timing_call):
        for name in CASES:
            for rows in BATCHES:
                params = SamplingParams(max_tokens=1, **CASES[name])
                llm.generate(["Once upon"] * rows, params, use_tqdm=False)
    return results


def _race(call: Any, sampler: Any, logits: Any, batch: Any) -> list[float]:
    from vllm_safe_sampler.sampling import kernels

    # One ordinary call shows what the inner two are given.
    with (
        mock.patch.object(sampler, "sample", wraps=sampler.sample) as sample,
        mock.patch.object(kernels, "fused_sample", wraps=kernels.fused_sample) as fused,
    ):
        call(sampler, logits, batch)
    (fused_args, fused_options), (sample_args, sample_options) = fused.call_args, sample.call_args

    calls = {
        "fused": lambda _: kernels.fused_sample(*fused_args, **fused_options),
        "sample": lambda _: (sampler.sample(*sample_args, **sample_options), sampler.end_step()),
        "ours": lambda _: call(sampler, logits, batch),
    }
    return list(race(calls, logits.device.type).values())
