"""An engine in this process: starting it, the probes that fit it, and running requests on it."""

import argparse
import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from vllm.config import VllmConfig
from vllm.exceptions import VLLMClientError
from vllm.v1.engine.llm_engine import LLMEngine
from vllm.v1.executor import Executor

from vllm_safe_sampler.doctor import probes
from vllm_safe_sampler.doctor.rendering import Rendered
from vllm_safe_sampler.doctor.results import CannotRunError, Probe


@contextlib.contextmanager
def started(config: VllmConfig) -> Iterator[LLMEngine]:
    engine = LLMEngine(config, Executor.get_class(config), log_stats=False, multiprocess_mode=False)
    try:
        yield engine
    finally:
        engine.engine_core.shutdown()


def built_in_probes(engine: LLMEngine) -> list[Probe]:
    on_cpu = engine.vllm_config.device_config.device_type == "cpu"
    return probes.built_in(engine.get_tokenizer(), engine.model_config.max_model_len, on_cpu)


def adapter_probes(engine: LLMEngine, args: argparse.Namespace) -> list[Probe]:
    if not engine.vllm_config.lora_config or engine.model_config.runner_type == "pooling":
        return []
    return [probes.for_adapter(adapter.name) for adapter in args.lora_modules or ()]


def complete(
    engine: LLMEngine,
    batch: list[Rendered],
    on_step: Callable[[list[Any]], None] = lambda outputs: None,
) -> dict[str, Any]:
    """Each request's last output, under the id by which the workers know it."""
    ids = {request.name: _add(engine, request) for request in batch}
    outputs: dict[str, Any] = {}
    while engine.has_unfinished_requests():
        on_step(step := engine.step())
        outputs |= {output.request_id: output for output in step}
    return {request_id: outputs[name] for name, request_id in ids.items()}


def _add(engine: LLMEngine, request: Rendered) -> str:
    try:
        return engine.add_request(
            request.name, request.prompt, request.params, lora_request=request.adapter
        )
    except (ValueError, VLLMClientError) as error:
        raise CannotRunError(f"a server would refuse the {request.name}: {error}") from error
