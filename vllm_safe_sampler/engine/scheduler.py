"""Acts on the workers' reports: withholds faulty tokens, then retries or ends the request."""

import time
from dataclasses import dataclass
from typing import Any
from weakref import WeakSet

import torch
from typing_extensions import override
from vllm.outputs import RequestError
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request, RequestStatus

from vllm_safe_sampler import settings
from vllm_safe_sampler.attach.seams import UnprotectedError, adopt
from vllm_safe_sampler.contract import messages
from vllm_safe_sampler.contract.reports import StepReport
from vllm_safe_sampler.contract.verdict import Verdict
from vllm_safe_sampler.engine import kv_cache
from vllm_safe_sampler.engine.fault_log import FaultLog
from vllm_safe_sampler.engine.rulings import Fault, History

_USED_AFTER_A_FAULT = (
    "grammar_compile_error_reqs",
    "_preempt_request",
    "running",
    "kv_cache_manager.evict_blocks",
    "kv_cache_manager.coordinator.find_longest_cache_hit",
    "encoder_cache_manager._evict",
)


def protect(core: Any) -> None:
    if not isinstance(core.scheduler, Scheduler):
        raise UnprotectedError(f"{type(core.scheduler).__name__} is not one of vLLM's schedulers")
    scheduler = adopt(core.scheduler, SafeScheduler, needs=_USED_AFTER_A_FAULT)
    scheduler.strict = settings.policy() == settings.Policy.STRICT
    scheduler.undrafted = WeakSet()
    scheduler.evicted_embeddings = set()
    scheduler.fault_log = FaultLog(
        lambda: [it for rank in core.collective_rpc("safe_sampler_findings") for it in rank[:3]]
    )
    scheduler.wider_dtype = None
    if core.vllm_config.model_config.dtype == torch.float16:
        has_bfloat16 = all(rank.has_bfloat16 for rank in core.safe_sampler_ranks)
        scheduler.wider_dtype = "bfloat16" if has_bfloat16 else "float32"


@dataclass
class _Case:
    """A faulty request, from before vLLM handles the step until after."""

    request: Request
    report: StepReport
    fault: Fault | None  # None where every row is healthy or repaired.
    suspect_blocks: set[int]


class SafeScheduler(Scheduler):
    strict: bool
    wider_dtype: str | None
    fault_log: FaultLog
    # Requests that no longer speculate: a draft's NaN can leak to the rows before it.
    undrafted: WeakSet[Request]
    evicted_embeddings: set[str]

    @override
    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        if self.undrafted:
            for request in self.undrafted:
                request.spec_token_ids = []
        output = super().schedule(*args, **kwargs)
        if self.evicted_embeddings:
            # vLLM lets workers keep an entry that is allocated again at once, as a retry's is.
            output.free_encoder_mm_hashes.extend(self.evicted_embeddings)
            self.evicted_embeddings.clear()
        return output

    @override
    def update_from_output(self, scheduler_output: Any, step: Any) -> Any:
        reports = step.num_nans_in_logits
        if not reports:
            return super().update_from_output(scheduler_output, step)
        step.num_nans_in_logits = None
        indices = {req_id: index for index, req_id in enumerate(step.req_ids)}
        cases = [
            self._withhold(request, report, step, indices[req_id])
            for req_id, report in reports.items()
            if (request := self.requests.get(req_id)) and _takes_output(request)
        ]
        results = super().update_from_output(scheduler_output, step)
        outputs: dict[str, list[Any]] = {case.request.request_id: [] for case in cases}
        for client in results.values():
            for output in client.outputs:
                outputs.get(output.request_id, []).append(output)
        for case in cases:
            self._settle(case, outputs[case.request.request_id])
        return results

    def _withhold(self, request: Request, report: StepReport, step: Any, index: int) -> _Case:
        """Leave vLLM only the tokens before the fault, and have it end a hopeless request."""
        history = vars(request).setdefault("safe_sampler", History())
        was_repairing = history.repairs
        fault = history.find_fault(report, request.num_tokens, self.strict)
        if history.repairs and not was_repairing:
            self._log(request, Verdict.DAMAGED, request.num_tokens, "repaired from here on")
        if fault is None:
            return _Case(request, report, None, set())

        del step.sampled_token_ids[index][fault.good_tokens :]
        if not fault.good_tokens:  # vLLM asserts that these come with a token.
            step.prompt_logprobs_dict.pop(request.request_id, None)
            step.prompt_token_id_logprobs_dict.pop(request.request_id, None)
        if not fault.retry:
            self.grammar_compile_error_reqs[request.request_id] = self._error(request, fault)
        if fault.verdict == Verdict.EMPTY:
            return _Case(request, report, fault, set())
        return _Case(
            request, report, fault, kv_cache.suspect_blocks(self.kv_cache_manager, request)
        )

    def _settle(self, case: _Case, outputs: list[Any]) -> None:
        request, fault = case.request, case.fault
        history: History = request.safe_sampler
        history.count_repairs(case.report, sum(len(output.new_token_ids) for output in outputs))
        # Good tokens may have finished the request before the fault mattered.
        finished = any(output.finished and output.error is None for output in outputs)
        # Only now, because vLLM caches blocks as it takes their tokens.
        self.kv_cache_manager.evict_blocks(case.suspect_blocks)
        for output in outputs:
            output.num_nans_in_logits = history.tally.pack()

        if fault is not None and not finished:
            prefill = request.prefill_stats  # Gone once the first token is out.
            inherited = bool(prefill and prefill.num_cached_tokens)
            history.count_fault(fault, request.num_tokens, inherited)
            self._log(
                request, fault.verdict, fault.position, "retrying" if fault.retry else "ended"
            )
            if not fault.retry:
                self._explain_error(history, case.report, outputs[-1])
            elif not request.is_finished():
                self._retry(request, fault)
            if fault.verdict != Verdict.EMPTY:
                encoder_cache = self.encoder_cache_manager
                self.evicted_embeddings |= kv_cache.evict_encoder_outputs(encoder_cache, request)
        request.num_nans_in_logits = history.tally.pack()  # vLLM copies it into later outputs.

    def _retry(self, request: Request, fault: Fault) -> None:
        """Recompute from the prompt and the good tokens, past every cache."""
        request.prefix_cache_hit_limit = 0
        if fault.verdict == Verdict.DEAD and self.num_spec_tokens:
            self.undrafted.add(request)
        if request.status == RequestStatus.RUNNING:
            self.running.remove(request)
            self._preempt_request(request, time.monotonic(), drop_stale_output=True)
        else:  # vLLM preempted it while this step ran, and would deliver the steps behind it.
            request.drop_stale_output = True

    def _error(self, request: Request, fault: Fault) -> RequestError:
        prompt_length = request.num_prompt_tokens
        where = messages.position_name(fault.position, prompt_length)
        if fault.verdict == Verdict.EMPTY:
            constraints = messages.constraints_at(
                request.sampling_params,
                fault.position - prompt_length,
                self.vllm_config.model_config,
            )
            message = messages.no_allowed_token(where, constraints)
            return RequestError(messages.NO_ALLOWED_TOKEN, message)
        message = messages.invalid_logits(fault.verdict, where, fault.returned, self.wider_dtype)
        return RequestError(messages.INVALID_LOGITS, message)

    def _explain_error(self, history: History, report: StepReport, output: Any) -> None:
        history.tally.engine_rank = self.parallel_config.data_parallel_index
        history.tally.during_weight_update = report.during_weight_update
        output.num_nans_in_logits = history.tally.pack()
        output.stop_reason = output.error.message  # All that the offline `LLM` passes on.

    def _log(self, request: Request, verdict: Verdict, position: int, action: str) -> None:
        where = messages.position_name(position, request.num_prompt_tokens)
        self.fault_log.write(request, verdict.name.lower(), where, action, verdict != Verdict.EMPTY)


def _takes_output(request: Request) -> bool:
    """Steps that were in flight at a retry ran on the bad KV. They must not spend another one."""
    dropped = request.num_stale_output_tokens > 0 and request.drop_stale_output
    return not dropped and not request.is_finished()
