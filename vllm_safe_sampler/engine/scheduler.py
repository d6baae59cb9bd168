"""Acts on the workers' reports: withholds faulty tokens, then retries or ends the request."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import torch
from typing_extensions import override
from vllm import envs
from vllm.v1.request import RequestStatus

from vllm_safe_sampler import settings
from vllm_safe_sampler.attach import releases
from vllm_safe_sampler.contract import messages
from vllm_safe_sampler.contract.messages import WhyNoRepair
from vllm_safe_sampler.contract.reports import NO_REPAIRS, StepReport, Tally
from vllm_safe_sampler.contract.verdict import Verdict
from vllm_safe_sampler.engine import kv_cache, transport
from vllm_safe_sampler.engine.diagnosis import AskRanks, RequestKV
from vllm_safe_sampler.engine.fault_log import FaultLog
from vllm_safe_sampler.engine.retries import RetryingScheduler, retries_are_safe
from vllm_safe_sampler.engine.rulings import Fault, History

if TYPE_CHECKING:
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs
    from vllm.v1.outputs import ModelRunnerOutput
    from vllm.v1.request import Request


@dataclass
class _FaultyStep:
    """One request's share of a step, from before vLLM handles the step until after."""

    request: Request
    report: StepReport
    history: History
    had_drafts: bool
    had_cached_kv: bool
    fault: Fault | None = None  # None where every row is repaired, or the request is refused.
    kv: RequestKV | None = None  # Only with a fault, for its log line.
    suspect_blocks: list[set[int]] = field(default_factory=list)
    outputs: list[EngineCoreOutput] = field(default_factory=list)
    pooled: torch.Tensor | None = None  # A pooling model's output, once it is withheld.


class SafeScheduler(RetryingScheduler):
    def set_up(self, ask_ranks: AskRanks, overflow_advice: str | None) -> None:
        self.set_up_retries()
        self._strict = settings.policy() == settings.Policy.STRICT
        # It has no reader for our tallies, and takes that number for a 32-bit count.
        self._has_rust_frontend = bool(envs.VLLM_USE_RUST_FRONTEND)
        self._has_worker_processes = transport.has_worker_processes(self.vllm_config)
        self._may_retry = retries_are_safe(self.vllm_config)
        self._overflow_advice = overflow_advice
        self._ask_ranks = ask_ranks
        self._fault_log = FaultLog(ask_ranks)
        self._histories: WeakKeyDictionary[Request, History] = WeakKeyDictionary()
        self._evicted_embeddings: set[str] = set()

    @override
    def schedule(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        output = super().schedule(*args, **kwargs)
        for new in output.scheduled_new_reqs:
            params = new.sampling_params
            if params is not None and params.extra_args and self._has_worker_processes:
                transport.replace_unsendable(new)
        if self._evicted_embeddings:
            # vLLM lets workers keep an entry that is allocated again at once, as a retry's is.
            output.free_encoder_mm_hashes.extend(self._evicted_embeddings)
            self._evicted_embeddings.clear()
        return output

    @override
    def update_from_output(
        self, scheduler_output: SchedulerOutput, model_runner_output: ModelRunnerOutput
    ) -> dict[int, EngineCoreOutputs]:
        reports: dict[str, StepReport] = model_runner_output.num_nans_in_logits
        if not reports:
            return super().update_from_output(scheduler_output, model_runner_output)
        model_runner_output.num_nans_in_logits = None
        steps = {}
        for index, req_id in enumerate(model_runner_output.req_ids):
            if req_id in reports and takes_output(request := self.requests.get(req_id)):
                steps[req_id] = step = _FaultyStep(
                    request,
                    reports[req_id],
                    self._history(request),
                    had_drafts=req_id in scheduler_output.scheduled_spec_decode_tokens,
                    had_cached_kv=self.began_with_cached_kv(request),
                )
                self._withhold(step, model_runner_output, index)
        results = super().update_from_output(scheduler_output, model_runner_output)
        for client in results.values():
            for output in client.outputs:
                if output.request_id in steps:
                    steps[output.request_id].outputs.append(output)
        for step in steps.values():
            self._settle(step)
        return results

    def _history(self, request: Request) -> History:
        if request not in self._histories:
            may_repair = bool(request.sampling_params) and self._why_no_repair(request) is None
            tally = Tally(engine_rank=self.vllm_config.parallel_config.data_parallel_index)
            self._histories[request] = History(may_repair, self._may_retry, tally)
        return self._histories[request]

    def _why_no_repair(self, request: Request) -> WhyNoRepair | None:
        if self._strict:
            return WhyNoRepair.STRICT
        untold = self._has_rust_frontend or NO_REPAIRS in (request.sampling_params.extra_args or ())
        return WhyNoRepair.UNTOLD if untold else None

    def _withhold(self, step: _FaultyStep, output: ModelRunnerOutput, index: int) -> None:
        """Leave vLLM only the tokens before the fault, and have it end a hopeless request."""
        request, history = step.request, step.history
        if not step.report.refusal:
            was_repairing = history.repairs
            step.fault = history.find_fault(step.report, request.num_tokens)
            if history.repairs and not was_repairing:
                row = Verdict.DAMAGED, request.num_tokens
                kv = kv_cache.held_by(self.kv_cache_manager, request)
                self._fault_log.fault(request, *row, "repaired from here on", kv, lasts=True)
            if step.fault is None:
                return
            step.kv = kv_cache.held_by(self.kv_cache_manager, request)

        good_tokens = step.fault.good_tokens if step.fault else 0
        if request.sampling_params is None:
            step.pooled, output.pooler_output[index] = output.pooler_output[index], None
        else:
            del output.sampled_token_ids[index][good_tokens:]
        if not good_tokens:  # vLLM asserts that these come with a token.
            output.prompt_logprobs_dict.pop(request.request_id, None)
            output.prompt_token_id_logprobs_dict.pop(request.request_id, None)
        if not (step.fault and step.fault.retry):
            # With a `RequestError` in place of None, the frontend would skip its clean-up.
            self.grammar_compile_error_reqs.update({request.request_id: None})
        if step.fault and step.fault.verdict != Verdict.EMPTY:
            step.suspect_blocks = kv_cache.suspect_blocks(self.kv_cache_manager, request)

    def _settle(self, step: _FaultyStep) -> None:
        request, fault, tally = step.request, step.fault, step.history.tally
        # Only now, because vLLM caches blocks as it takes their tokens.
        kv_cache.evict_blocks(self.kv_cache_manager, step.suspect_blocks)
        step.history.count_repairs(step.report, sum(len(o.new_token_ids) for o in step.outputs))
        # vLLM copies the request's number into its later outputs.
        request.num_nans_in_logits = self._packed(tally)
        for output in step.outputs:
            output.num_nans_in_logits = request.num_nans_in_logits

        # Good tokens may have finished the request before the fault mattered.
        failed = bool(step.outputs) and request.status == RequestStatus.FINISHED_ERROR
        if fault and (failed or not request.is_finished()):
            self._act_on_fault(step, fault, failed)
            request.num_nans_in_logits = self._packed(tally)
        if failed and (fault or step.report.refusal):
            self._explain_error(step, step.outputs[-1])

    def _act_on_fault(self, step: _FaultyStep, fault: Fault, failed: bool) -> None:
        request, history = step.request, step.history
        inherited = fault.retry and self._may_be_a_clients_doing(step)
        history.count_fault(fault, request.num_tokens, inherited)
        action = "ended" if failed else "retrying"
        assert step.kv is not None
        self._fault_log.fault(request, fault.verdict, fault.position, action, step.kv, lasts=failed)
        if not failed:
            self.retry(request)
            if step.had_drafts and fault.verdict == Verdict.DEAD:
                self.pause_drafts(request, history.tally.retries)
        if fault.verdict != Verdict.EMPTY:
            encoder_cache = self.encoder_cache_manager
            self._evicted_embeddings |= kv_cache.evict_encoder_outputs(encoder_cache, request)

    def _may_be_a_clients_doing(self, step: _FaultyStep) -> bool:
        """A retry leaves out cached KV and drafts, so it also heals NaN that came in with them."""
        if step.had_cached_kv:
            return True
        is_float16 = self.vllm_config.model_config.dtype == torch.float16
        return step.had_drafts and (
            is_float16 or any(rank.num_findings for rank in self._ask_ranks("safe_sampler_status"))
        )

    def _explain_error(self, step: _FaultyStep, output: EngineCoreOutput) -> None:
        tally = step.history.tally
        tally.error, output.stop_reason = self._error(step)
        if step.pooled is not None:  # The frontend needs one, and no part of it may be used.
            output.pooling_output = torch.full_like(step.pooled, torch.nan)
        output.num_nans_in_logits = self._packed(tally)
        if step.report.refusal or self._has_rust_frontend:  # Which hides the message of a 500.
            self._fault_log.write(step.request, output.stop_reason)
        if self._has_rust_frontend:
            releases.explain_to_rust(
                output, is_bad_request=tally.error not in messages.MODEL_ERRORS
            )
        # vLLM sends these with a request's first token, and counts its prompt tokens from them.
        output.prefill_stats = step.request.take_prefill_stats()

    def _packed(self, tally: Tally) -> int:
        return 0 if self._has_rust_frontend else tally.pack()

    def _error(self, step: _FaultyStep) -> tuple[str, str | None]:
        """Its name and its message."""
        request, fault = step.request, step.fault
        if fault is None:
            return messages.INVALID_PARAMETERS, step.report.refusal
        why_no_retry = fault.why_no_retry or messages.WhyNoRetry.EXHAUSTED
        if step.pooled is not None:
            return messages.INVALID_OUTPUT, messages.invalid_output(
                why_no_retry, self._overflow_advice
            )
        where = messages.position_name(fault.position, request.num_prompt_tokens)
        if fault.verdict == Verdict.EMPTY:
            constraints = messages.constraints_at(
                request.sampling_params,
                fault.position - request.num_prompt_tokens,
                self.vllm_config.model_config,
            )
            return messages.NO_ALLOWED_TOKEN, messages.no_allowed_token(where, constraints)
        if step.report.weights_discarded:
            return messages.INVALID_LOGITS, messages.weights_discarded(where)
        return messages.INVALID_LOGITS, messages.invalid_logits(
            fault.verdict, where, why_no_retry, self._why_no_repair(request), self._overflow_advice
        )


def takes_output(request: Request | None) -> bool:
    """Steps that were in flight at a retry ran on the bad KV. They must not spend another one."""
    if request is None or request.is_finished():
        return False
    return not (request.num_stale_output_tokens > 0 and request.drop_stale_output)
