"""Starts an engine in this process, runs the probes, and gathers what every rank saw."""

import argparse
import asyncio
import dataclasses
from collections.abc import Callable, Iterable
from typing import TypeVar

import torch
from vllm.config import ModelConfig
from vllm.outputs import PoolingRequestOutput, RequestOutput
from vllm.usage.usage_lib import UsageContext
from vllm.v1.engine.llm_engine import LLMEngine

from vllm_safe_sampler.attach import releases
from vllm_safe_sampler.contract.messages import wider_dtype
from vllm_safe_sampler.doctor import arguments, engines, pooling
from vllm_safe_sampler.doctor.comparison import loop_length
from vllm_safe_sampler.doctor.rendering import Rendered, Renderer, parse_body
from vllm_safe_sampler.doctor.results import (
    Answer,
    BadOutput,
    CannotRunError,
    Examination,
    Job,
    Layer,
    Probe,
    Progress,
)
from vllm_safe_sampler.doctor.tracer import keep_highest
from vllm_safe_sampler.doctor.worker import RankNotes, use_doctor_workers
from vllm_safe_sampler.float16 import startup as float16

T = TypeVar("T")


def examine(job: Job, progress: Progress) -> Examination:
    args = arguments.parse(job.vllm_args)
    engine_args = arguments.traced_args(args)
    model = engine_args.model
    if job.against is not None:
        reference_args = arguments.reference_args(engine_args, job.against)
        engine_args = reference_args if job.is_reference else engine_args
    # As the user wrote it: offline, vLLM puts a path in the place of a name.
    name = job.against if job.is_reference and engine_args.model != model else args.model
    config = engine_args.create_engine_config(UsageContext.OPENAI_API_SERVER)
    # First all that can fail without loading the model.
    pools = config.model_config.runner_type == "pooling"
    for probe in job.probes:
        (pooling.texts_of if pools else parse_body)(probe)
    if config.model_config.skip_tokenizer_init:
        raise CannotRunError("the probes need a tokenizer: leave out --skip-tokenizer-init")
    if cause := releases.why_v1_runner(config):
        raise CannotRunError(f"this vLLM picks its V1 model runner because of {cause}")
    use_doctor_workers(config)

    progress(f"Loading {name} in {_name(config.model_config.dtype)}", None)
    with engines.started(config) as engine:
        progress("Scanning the weights", None)
        engine.collective_rpc("doctor_start")
        tried = job.probes if job.is_reference else job.probes + _built_in(engine, args)
        if pools:
            outputs = pooling.run(engine, tried, progress)
        else:
            outputs = asyncio.run(_run(engine, Renderer(engine, args), tried, job, progress))
        return _gather(engine, str(name), outputs, engine.collective_rpc("doctor_finish"), tried)


def _built_in(engine: LLMEngine, args: argparse.Namespace) -> list[Probe]:
    return engines.built_in_probes(engine) + engines.adapter_probes(engine, args)


async def _run(
    engine: LLMEngine, renderer: Renderer, tried: list[Probe], job: Job, progress: Progress
) -> dict[str, RequestOutput]:
    """The user's request runs by itself, and then the built-in probes as one batch."""
    outputs: dict[str, RequestOutput] = {}
    for is_users, label in (True, "Running your request"), (False, "Running short and long probes"):
        chosen = [probe for probe in tried if probe.is_users == is_users]
        batch = [request for probe in chosen for request in await renderer.render(probe)]
        if job.against is not None:
            for request in batch:
                request.params.logprobs = arguments.NUM_LOGPROBS
        outputs |= _generate(engine, batch, lambda done: progress(label, done))  # noqa: B023
    return outputs


def _generate(
    engine: LLMEngine, batch: list[Rendered], progress: Callable[[float], None]
) -> dict[str, RequestOutput]:
    def on_step(outputs: list[RequestOutput]) -> None:
        if outputs:
            num_steps = max(len(output.outputs[0].token_ids) for output in outputs)
            progress(num_steps / max(request.params.max_tokens for request in batch))

    if batch:
        progress(0)
    return engines.complete(engine, batch, on_step)


def _gather(
    engine: LLMEngine,
    name: str,
    outputs: dict[str, RequestOutput | PoolingRequestOutput],
    ranks: list[RankNotes],
    tried: list[Probe],
) -> Examination:
    model_config = engine.model_config
    layers: dict[str, Layer] = {}
    for rank in ranks:
        for layer in rank.layers.values():
            keep_highest(layers, layer)
    missing = [rank.missing_weights for rank in ranks]
    has_bfloat16 = all(rank.has_bfloat16 for rank in ranks)
    return Examination(
        model=name,
        dtype=_name(model_config.dtype),
        dtype_max=torch.finfo(model_config.dtype).max,
        wider_dtype=wider_dtype(model_config.dtype, has_bfloat16),
        is_scaled=float16.is_active(engine.vllm_config),
        can_scale=float16.can_offer(engine.vllm_config),
        quantization=model_config.quantization,
        kv_cache_dtype=engine.vllm_config.cache_config.cache_dtype,
        trained_length=_trained_length(model_config),
        num_ranks=len(ranks),
        bad_weights=_unique(rank.bad_weights for rank in ranks),
        missing_weights=None if None in missing else _unique(filter(None, missing)),
        weights_beyond_dtype=_unique(rank.weights_beyond_dtype for rank in ranks),
        answers=[_answer(output, _first_bad(key, ranks)) for key, output in outputs.items()],
        layers=list(layers.values()),
        probes=tried,
    )


def _trained_length(model_config: ModelConfig) -> int:
    """The longest context that vLLM would allow without VLLM_ALLOW_LONG_MAX_MODEL_LEN."""
    return model_config.get_and_verify_max_len(-1)


def _first_bad(request_id: str, ranks: list[RankNotes]) -> BadOutput | None:
    sightings = [rank.sightings[request_id] for rank in ranks if request_id in rank.sightings]
    if not sightings:
        return None
    first = min(sightings, key=lambda seen: (seen.when, seen.output.position or 0))
    seen_on = [rank for seen in sightings if seen.when == first.when for rank in seen.output.ranks]
    return dataclasses.replace(first.output, ranks=seen_on)


def _answer(output: RequestOutput | PoolingRequestOutput, first_bad: BadOutput | None) -> Answer:
    if not isinstance(output, RequestOutput):
        return pooling.answer(output, first_bad)
    (completion,) = output.outputs
    token_ids, steps = list(completion.token_ids), list(completion.logprobs or ())
    error = str(completion.stop_reason) if completion.finish_reason == "error" else None
    mark = getattr(completion, "safe_sampler", None)
    return Answer(
        probe=output.request_id,
        prompt_length=len(output.prompt_token_ids),
        token_ids=token_ids,
        text=completion.text,
        error=error,
        healed=bool(mark and not mark["repaired_steps"] and not error),
        loop_length=None if first_bad else loop_length(token_ids),
        first_bad_output=first_bad,
        pieces=[
            step[token].decoded_token or "" for token, step in zip(token_ids, steps, strict=False)
        ],
        logprobs=[{token: entry.logprob for token, entry in step.items()} for step in steps],
    )


def _unique(lists: Iterable[list[T]]) -> list[T]:
    return list(dict.fromkeys(item for items in lists for item in items))


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
