"""Our host work outside the sampler, on a healthy step."""

from argparse import Namespace
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock
from weakref import WeakSet

import numpy as np

from bench.engine import in_confined_process
from bench.report import Table, duration
from bench.timing import race

REQUESTS = 256


def run(options: Namespace) -> Iterator[Table]:
    added = in_confined_process(measure, options.device)
    added["All"] = sum(added.values())
    rows = [[place, duration(seconds)] for place, seconds in added.items()]
    yield Table(
        f"Host time added to a healthy step of {REQUESTS} requests", ["Where", "Time"], rows
    )


def measure() -> dict[str, float]:
    """Each override runs over a stock method that does nothing, whose own time is taken off."""
    from vllm.v1.engine import EngineCoreOutput
    from vllm.v1.worker.gpu.async_utils import AsyncOutput
    from vllm_safe_sampler.frontend.replies import editing_send

    from vllm_safe_sampler.engine.scheduler import SafeScheduler
    from vllm_safe_sampler.frontend.outputs import Reply, SafeOutputProcessor
    from vllm_safe_sampler.worker.output import ReportingOutput
    from vllm_safe_sampler.worker.runner import SafeModelRunner
    from vllm_safe_sampler.worker.sampler import SafeSampler

    step, verdicts = SimpleNamespace(num_nans_in_logits=None), np.zeros(REQUESTS, np.int32)
    outputs = [EngineCoreOutput(str(i), [i]) for i in range(REQUESTS)]
    pending = object.__new__(AsyncOutput)
    worker = {
        "worker": SimpleNamespace(_weight_update_active=False, awaits_weights=False),
        "sampler": object.__new__(SafeSampler),
        "prompt_logprobs_worker": SimpleNamespace(pending=[]),
    }
    scheduler = {"undrafted": WeakSet(), "evicted_embeddings": set()}
    on_host = {"num_nans": verdicts, "prompt_verdicts": []}

    def stream(send: Any) -> Callable[[int], Any]:
        return lambda _: [send({}) for _ in range(REQUESTS)]

    def plain_send(message: Any) -> Any:
        return mock.AsyncMock()() if message else None

    ours = editing_send({}, Reply(), plain_send)
    next(ours({"type": "http.response.start", "status": 200, "headers": []}).__await__(), None)
    streaming = race({"ours": stream(ours), "stock": stream(plain_send)}, "cpu")
    return {
        "Worker": _added(SafeModelRunner, "sample_tokens", worker, pending, None)
        + _added(ReportingOutput, "get_output", on_host, step),
        "Scheduler": _added(SafeScheduler, "schedule", scheduler, None)
        + _added(SafeScheduler, "update_from_output", {}, None, None, step),
        "Output processor": _added(SafeOutputProcessor, "process_outputs", {}, None, outputs),
        "HTTP, if every request streams": streaming["ours"] - streaming["stock"],
    }


def _added(ours: type, method: str, state: dict[str, Any], result: Any, *args: Any) -> float:
    def caller(cls: type) -> Callable[[int], Any]:
        instance = object.__new__(cls)
        return lambda _: (vars(instance).update(state), getattr(instance, method)(*args))

    stock = ours.__base__
    with mock.patch.object(stock, method, lambda *_: result):
        best = race({"ours": caller(ours), "stock": caller(stock)}, "cpu")
    return best["ours"] - best["stock"]
