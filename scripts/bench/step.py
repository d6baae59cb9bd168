"""One step of sampling on a GPU, through the samplers and the request tables of a real engine."""

import contextlib
import copy
import itertools
from argparse import Namespace
from collections.abc import Iterator
from functools import partial
from typing import Any
from unittest import mock

import torch

from bench.dummy_engine import SHAPES, SHRUNKEN, dummy_engine
from bench.gpu_timing import Times, gpu_seconds, host_seconds, rotating_logits
from bench.inputs import SETTINGS
from bench.report import Table, duration
from vllm_safe_sampler import settings

TRITON, FLASHINFER, GUARD, FUSED = "vLLM, Triton", "FlashInfer", "Guard", "Fused"
GUARD_SHAPE, GUARD_TARGET = (128, 131_072), 25e-6
BATCHES, TARGETS_FROM_BATCH = (1, 16, 128, 256), 16
# Name: the parameters, and the speed-up that the fused step is to reach.
CASES: dict[str, tuple[dict[str, Any], int]] = {
    "greedy": ({"temperature": 0}, 1),
    **{name: (params, 2) for name, params in SETTINGS.items()},
    # The sampled token's alone, as RL rollouts ask.
    **{f"{name}, logprobs": (params | {"logprobs": 0}, 2) for name, params in SETTINGS.items()},
}


def run(options: Namespace) -> Iterator[Table]:
    on_gpu = options.device == "cuda"
    shape = SHAPES["0.6B"]._replace(num_hidden_layers=1) if on_gpu else SHRUNKEN
    kinds, batches = (["peaked", "broad"], BATCHES) if on_gpu else (["peaked"], BATCHES[1:2])
    variables = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", settings.FUSED_GPU: "1"}
    # The model never runs, so it needs no graphs.
    with dummy_engine(shape, max(batches), options, variables, enforce_eager=True) as engine:
        guard_shape = GUARD_SHAPE if on_gpu else (2, shape.vocab_size)
        yield guard_table(guard_shape, engine.call(_time_guard, guard_shape, options.device))
        for name, (params, target) in CASES.items():
            results = {
                (kind, rows): engine.call(_time_samplers, params, kind, rows, options.device)
                for kind, rows in itertools.product(kinds, batches)
            }
            yield sampler_table(
                f"{name.capitalize()}, {shape.vocab_size:,} tokens", results, target
            )


def guard_table(shape: tuple[int, int], times: Times) -> Table:
    table = Table("The guard alone", ["Logits", "GPU", "Host", "Target"])
    target = table.target(f"at most {duration(GUARD_TARGET)}", times.gpu <= GUARD_TARGET)
    table.rows.append([f"{shape[0]} x {shape[1]:,}", *map(duration, times), target])
    return table


def sampler_table(
    title: str, results: dict[tuple[str, int], dict[str, Times]], target: int
) -> Table:
    columns = [TRITON, FLASHINFER, GUARD, FUSED]
    table = Table(f"{title}: GPU / host", ["Logits", *columns, "Speed-up", "Target on the GPU"])
    for (kind, rows), times in results.items():
        cells = [" / ".join(map(duration, times.get(name, ()))) or "unused" for name in columns]
        stock = [times[name] for name in (TRITON, FLASHINFER) if name in times]
        gpu = min(it.gpu for it in stock) / times[FUSED].gpu
        host = min(it.host for it in stock) / times[FUSED].host
        has_target = target == 1 or rows >= TARGETS_FROM_BATCH
        verdict = table.target(f"{target}x", gpu >= target) if has_target else ""
        table.rows.append([f"{kind}, {rows}", *cells, f"{gpu:.2f}x / {host:.2f}x", verdict])
    return table


def _time_guard(llm: Any, shape: tuple[int, int], device: str) -> Times:
    guard, inputs = _runner(llm).sampler.guard, rotating_logits("broad", *shape, device)
    with torch.inference_mode():
        host = host_seconds(guard, inputs)
        return Times(gpu_seconds(guard, inputs), host)


@torch.inference_mode()
def _time_samplers(llm: Any, params: dict, kind: str, rows: int, device: str) -> dict[str, Times]:
    from vllm import SamplingParams
    from vllm.v1.worker.gpu.input_batch import InputBatch

    runner = _runner(llm)
    requests = {slot: SamplingParams(**params) for slot in range(rows)}
    for slot, request in requests.items():
        runner.sampler.add_request(slot, request)
    runner.sampler.apply_staged_writes()
    runner.sampler.note_requests(requests)
    batch = InputBatch.make_dummy(rows, rows, runner.input_buffers)
    inputs = rotating_logits(kind, rows, runner.vocab_size, device)

    times = {}
    for name, sampler in _contenders(runner.sampler, "top_p" in params).items():
        call = partial(sampler, input_batch=batch)
        host = host_seconds(call, inputs)
        with _capturable_flashinfer() if sampler.use_flashinfer else contextlib.nullcontext():
            times[name] = Times(gpu_seconds(call, inputs), host)
    return times


def _runner(llm: Any) -> Any:
    return llm.collective_rpc(lambda wrapper: wrapper.worker.model_runner)[0]


def _contenders(fused: Any, has_filters: bool) -> dict[str, Any]:
    """The engine's sampler under other classes. They share its tables, which are pinned."""
    from vllm.v1.worker.gpu.sample.sampler import Sampler

    from vllm_safe_sampler.worker.fused_sampler import FusedSampler
    from vllm_safe_sampler.worker.sampler import SafeSampler

    if not isinstance(fused, FusedSampler):
        raise RuntimeError("This engine does not fuse. Its warning above says why.")

    def recast(cls: type, **fields: Any) -> Any:
        sampler = copy.copy(fused)
        sampler.__class__ = cls
        vars(sampler).update(fields)
        return sampler

    contenders = {TRITON: recast(Sampler, compute_nans=False, use_flashinfer=False)}
    if fused.use_flashinfer and has_filters:
        contenders[FLASHINFER] = recast(Sampler, compute_nans=False)
    return contenders | {GUARD: recast(SafeSampler), FUSED: fused}


def _capturable_flashinfer() -> contextlib.AbstractContextManager:
    """FlashInfer reads and sets torch's generator on the host, which a capture may forbid."""
    offsets = itertools.count(step=1 << 16)
    return mock.patch("flashinfer.sampling.get_seed_and_offset", lambda *_: (0, next(offsets)))
