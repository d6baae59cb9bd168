"""Starts the user's own configuration in this process, and has it serve and audit the probes."""

import argparse
import asyncio
import dataclasses
from collections import Counter
from collections.abc import Callable
from typing import Any

from vllm.config import VllmConfig
from vllm.outputs import PoolingRequestOutput, RequestOutput
from vllm.usage.usage_lib import UsageContext
from vllm.v1.engine.llm_engine import LLMEngine

from vllm_safe_sampler.attach.seams import UnprotectedError
from vllm_safe_sampler.contract.audits import Audit, Outcome
from vllm_safe_sampler.doctor import arguments, engines, pooling, probes
from vllm_safe_sampler.doctor.rendering import Rendered, Renderer
from vllm_safe_sampler.doctor.results import CannotRunError, Job, Probe, Progress, describe
from vllm_safe_sampler.doctor.served.results import HEALED, REPAIRED, Round, Run
from vllm_safe_sampler.doctor.served.switches import SWITCHES
from vllm_safe_sampler.frontend.engines import only_engine_status
from vllm_safe_sampler.frontend.offline import first_error
from vllm_safe_sampler.frontend.outputs import error_of


def serve(job: Job, progress: Progress, keep: Callable[[Run], None]) -> Run:
    """`keep` gets the run so far, in case this process dies."""
    args = arguments.parse(job.vllm_args)
    try:
        engine_args = arguments.served_args(args, job.switched_off)
        config = engine_args.create_engine_config(UsageContext.OPENAI_API_SERVER)
    except Exception as error:
        raise CannotRunError(describe(error)) from error
    if config.speculative_config:
        config.observability_config.per_request_spec_decode_metrics = "summary"
    run = Run(list(job.switched_off), _switches_on(config), args.left_out)
    run.pools = config.model_config.runner_type == "pooling"
    run.batches = config.scheduler_config.max_num_seqs > 1
    keep(run)

    def note(round_: Round) -> None:
        run.rounds.append(round_)
        keep(run)

    try:
        with engines.started(config) as engine:
            run.on = _switches_on(config)  # vLLM drops some once it has seen the model's layers.
            asyncio.run(_Client(engine, args, progress, note).send_all(job.probes))
    except UnprotectedError as error:
        raise CannotRunError(str(error)) from error
    return run


def _switches_on(config: VllmConfig) -> list[str]:
    return [name for name, switch in SWITCHES.items() if switch.is_on(config)]


class _Client:
    def __init__(
        self,
        engine: LLMEngine,
        args: argparse.Namespace,
        progress: Progress,
        note: Callable[[Round], None],
    ) -> None:
        self._engine, self._args, self._progress, self._note = engine, args, progress, note
        pools = engine.model_config.runner_type == "pooling"
        self._renderer = None if pools else Renderer(engine, args)

    async def send_all(self, users: list[Probe]) -> None:
        engine, max_model_len = self._engine, self._engine.model_config.max_model_len
        built_in = engines.built_in_probes(engine)
        await self._send("alone", users or built_in[:1])
        batch = [*built_in, probes.repeating(engine.get_tokenizer(), max_model_len)]
        outputs = await self._send("batch", batch)
        # As a chat's next turn does, these read blocks that decode steps have written.
        next_turns = [
            probes.continuing(f"after {output.request_id}", _all_tokens(output), max_model_len)
            for output in outputs
            if not self._renderer or len(output.outputs[0].token_ids) > 1
        ]
        await self._send("again", users + next_turns)
        for probe in engines.adapter_probes(engine, self._args):
            await self._send(probe.name, [probe])  # Another adapter could displace it unaudited.

    async def _send(self, name: str, chosen: list[Probe]) -> list[Any]:
        self._progress(f"Serving and auditing the probes: {name}", None)
        batch = [request for probe in chosen for request in await self._render(probe)]
        sizes: list[int] = []
        finished = engines.complete(self._engine, batch, lambda step: sizes.append(len(step)))
        outputs = list(finished.values())
        self._note(_round(name, outputs, max(sizes, default=0), self._audits()))
        return outputs

    async def _render(self, probe: Probe) -> list[Rendered]:
        if self._renderer is None:
            return pooling.render(self._engine, probe)
        if not probe.is_users:  # An early end would leave no decode step to audit.
            probe = dataclasses.replace(probe, body=probe.body | {"ignore_eos": True})
        return await self._renderer.render(probe)

    def _audits(self) -> list[Audit]:
        """Of the requests since the last call. The engine audits only while it is stepped."""
        while self._engine.engine_core.engine_core.scheduler.has_unfinished_requests():
            self._engine.step()
        news = only_engine_status(self._engine).audits
        return [Audit(*audit) for audit, count in news for _ in range(count)]


def _all_tokens(output: RequestOutput | PoolingRequestOutput) -> list[int]:
    written = output.outputs[0].token_ids if isinstance(output, RequestOutput) else ()
    return [*output.prompt_token_ids, *written]


def _round(name: str, outputs: list[Any], largest_batch: int, audits: list[Audit]) -> Round:
    completions = [output.outputs[0] for output in outputs if isinstance(output, RequestOutput)]
    drafts = [it.spec_decode_metrics for it in completions if it.spec_decode_metrics]
    outcomes = Counter(audit.outcome for audit in audits)
    return Round(
        name,
        len(outputs),
        largest_batch,
        cached_tokens=sum(output.num_cached_tokens or 0 for output in outputs),
        decoded_tokens=sum(len(completion.token_ids[1:]) for completion in completions),
        drafted_tokens=sum(it.num_draft_tokens for it in drafts),
        accepted_tokens=sum(n * steps for it in drafts for n, steps in enumerate(it.histogram)),
        faults={output.request_id: fault for output in outputs if (fault := _fault(output))},
        matches=outcomes[Outcome.MATCH],
        mismatches=outcomes[Outcome.MISMATCH],
        skipped=dict(Counter(audit.reason for audit in audits if audit.reason)),
        largest_gap=max((audit.gap for audit in audits if audit.gap is not None), default=None),
    )


def _fault(output: RequestOutput | PoolingRequestOutput) -> str | None:
    if isinstance(output, RequestOutput):
        error, result = first_error(output.outputs), output.outputs[0]
    else:
        error, result = error_of(output.outputs), output.outputs
    if error:
        return error.partition(":")[0]
    if mark := getattr(result, "safe_sampler", None):
        return REPAIRED if mark["repaired_steps"] else HEALED
    return None
