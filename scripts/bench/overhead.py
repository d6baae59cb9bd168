"""Our host work outside the sampler, on a healthy step."""

from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest import mock
from weakref import WeakKeyDictionary, WeakSet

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
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.engine import EngineCoreOutput
    from vllm.v1.engine.output_processor import OutputProcessor
    from vllm.v1.worker.gpu.async_utils import AsyncOutput
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

    from vllm_safe_sampler.engine.scheduler import SafeScheduler
    from vllm_safe_sampler.frontend.middleware import editing_send
    from vllm_safe_sampler.frontend.outputs import SafeOutputProcessor
    from vllm_safe_sampler.frontend.reply import Reply
    from vllm_safe_sampler.worker.output import ReportingOutput
    from vllm_safe_sampler.worker.prompt_logprobs import SafePromptLogprobsWorker
    from vllm_safe_sampler.worker.runner import SafeModelRunner
    from vllm_safe_sampler.worker.sampler import SafeSampler

    step = SimpleNamespace(num_nans_in_logits=None, scheduled_new_reqs=[])
    outputs = [EngineCoreOutput(str(i), [i]) for i in range(REQUESTS)]
    prompt_logprobs = object.__new__(SafePromptLogprobsWorker)
    prompt_logprobs.set_up(guard=None)
    runner = {
        "findings": SimpleNamespace(has_changed=False),
        "weights_discarded": False,
        "_only_observes": False,
        "refusals": {},
        "sampler": object.__new__(SafeSampler),
        "prompt_logprobs_worker": prompt_logprobs,
    }
    scheduler = {
        "_undrafted_until": WeakKeyDictionary(),
        "_just_retried": WeakSet(),
        "_evicted_embeddings": set(),
    }
    on_host = {
        "num_nans": np.zeros(REQUESTS, np.int32),
        "copy_event": SimpleNamespace(synchronize=lambda: None),
        "_prompt_verdicts": [],
        "_refusals": {},
    }
    on_runner = partial(_added, SafeModelRunner, GPUModelRunner, runner)
    on_scheduler = partial(_added, SafeScheduler, Scheduler, scheduler)
    on_processor = partial(_added, SafeOutputProcessor, OutputProcessor, {"canary_ids": set()})

    def stream(send: Any) -> Callable[[int], Any]:
        return lambda _: [send({}) for _ in range(REQUESTS)]

    def plain_send(message: Any) -> Any:
        return mock.AsyncMock()() if message else None

    ours = editing_send({}, Reply(), plain_send)
    next(ours({"type": "http.response.start", "status": 200, "headers": []}).__await__(), None)
    streaming = race({"ours": stream(ours), "stock": stream(plain_send)}, "cpu")
    return {
        "Worker": on_runner("add_requests", None, step)
        + on_runner("sample_tokens", object.__new__(AsyncOutput), None)
        + _added(ReportingOutput, AsyncOutput, on_host, "get_output", step),
        "Scheduler": on_scheduler("schedule", step)
        + on_scheduler("update_from_output", None, None, step),
        "Output processor": on_processor("process_outputs", None, outputs),
        "HTTP, if every request streams": streaming["ours"] - streaming["stock"],
    }


def _added(
    ours: type, stock: type, state: dict[str, Any], method: str, result: Any, *args: Any
) -> float:
    def caller(cls: type) -> Callable[[int], Any]:
        instance = object.__new__(cls)
        return lambda _: (vars(instance).update(state), getattr(instance, method)(*args))

    with mock.patch.object(stock, method, lambda *_: result):
        best = race({"ours": caller(ours), "stock": caller(stock)}, "cpu")
    return best["ours"] - best["stock"]
