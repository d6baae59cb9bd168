"""A call's time on the GPU, apart from its time on the host."""

import itertools
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from bench.inputs import make_logits

Call = Callable[[torch.Tensor], Any]

_ROUNDS = 9
_MIN_INPUTS = 8  # The work depends on the logits, and one slow row holds up its batch.
_CALLS_AT_ONCE = 8  # Many more would fill CUDA's queue, and the host would wait for the GPU.


class Times(NamedTuple):
    gpu: float
    host: float


def rotating_logits(kind: str, rows: int, vocab: int, device: str) -> list[torch.Tensor]:
    """Four times what the L2 cache holds, so that each call reads from memory."""
    first = make_logits(kind, rows, vocab, device)
    if device != "cuda":
        return [first]
    cache_bytes = torch.cuda.get_device_properties(first.device).L2_cache_size
    count = max(_MIN_INPUTS, 4 * cache_bytes // first.nbytes + 1)
    return [first, *(make_logits(kind, rows, vocab, device) for _ in range(count - 1))]


def host_seconds(call: Call, inputs: list[torch.Tensor]) -> float:
    """To queue one call. The first round also compiles, and the median leaves it out."""
    inputs, samples = inputs[:_CALLS_AT_ONCE], []
    for _ in range(_ROUNDS if inputs[0].is_cuda else 1):
        start = time.perf_counter()
        for logits in inputs:
            call(logits)
        samples.append((time.perf_counter() - start) / len(inputs))
        if inputs[0].is_cuda:
            torch.cuda.synchronize()
    return statistics.median(samples)


def gpu_seconds(call: Call, inputs: list[torch.Tensor]) -> float:
    """For one call that has run before. A rehearsal has no GPU time, and gets the host's."""
    if not inputs[0].is_cuda:
        return host_seconds(call, inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for logits in inputs:
            call(logits)
    # Each replay is queued while the one before it runs, so no interval holds a launch.
    ends = [torch.cuda.Event(enable_timing=True) for _ in range(_ROUNDS + 1)]
    for end in ends:
        graph.replay()
        end.record()
    torch.cuda.synchronize()
    milliseconds = statistics.median(a.elapsed_time(b) for a, b in itertools.pairwise(ends))
    return milliseconds / 1000 / len(inputs)
