"""Puts the safe sampler into one rank's worker and model runner, when the engine asks."""

from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch
from typing_extensions import override
from vllm.v1.worker.gpu.async_utils import AsyncOutput
from vllm.v1.worker.gpu.structured_outputs import StructuredOutputsWorker
from vllm.v1.worker.gpu_worker import Worker

from vllm_safe_sampler.attach.seams import UnprotectedError, adopt
from vllm_safe_sampler.engine.kv_cache import zero_new_blocks
from vllm_safe_sampler.sampling import kernels
from vllm_safe_sampler.worker.findings import WeightFindings
from vllm_safe_sampler.worker.intake import ContainingRunner
from vllm_safe_sampler.worker.output import ReportingOutput
from vllm_safe_sampler.worker.prompt_logprobs import SafePromptLogprobsWorker
from vllm_safe_sampler.worker.sampler import SafeSampler

if TYPE_CHECKING:
    from vllm.v1.core.sched.output import GrammarOutput
    from vllm.v1.kv_cache_interface import KVCacheConfig

# Any other may ignore the logits. By name, so that no feature is imported only to be compared.
_GUARDABLE = ("Sampler", "GPUWatermarkSampler", "RejectionSampler", "NoneType")


class SafeWorker(Worker):
    def set_up(self) -> None:
        adopt(self.model_runner, SafeModelRunner).set_up(self)

    def safe_sampler_findings(self) -> list[str]:
        """The engine and `stats` call this by name."""
        return self.model_runner.findings.current()

    @override
    def initialize_from_config(self, kv_cache_config: "KVCacheConfig") -> None:
        zero_new_blocks(kv_cache_config)  # The engine sees to the scheduler's side.
        super().initialize_from_config(kv_cache_config)

    @override
    def sleep(self, level: int = 1, **kwargs: Any) -> None:
        # Level 2 discards the weights, and `wake_up` may come before the reload.
        self.model_runner.awaits_weights |= level == 2
        super().sleep(level, **kwargs)

    @override
    def finish_weight_update(self, *args: Any, **kwargs: Any) -> Any:
        result = super().finish_weight_update(*args, **kwargs)
        self.model_runner.note_new_weights()
        return result


class SafeModelRunner(ContainingRunner):
    masked_token_ids: torch.Tensor | None

    def set_up(self, worker: Worker) -> None:
        self.set_up_intake()
        self._worker = worker
        self._guard: ModuleType = kernels
        self._fuses = False
        # Readiness is not judged on weights that are not meant to be valid.
        self.awaits_weights = False
        self._protect_sampling()
        self.findings = WeightFindings(self, worker.rank)

    def choose_sampling(self, *, guard: ModuleType | None = None, fuses: bool = False) -> None:
        self._guard, self._fuses = guard or self._guard, fuses
        if self.sampler is not None:
            self.sampler.kernels = self._guard
            if fuses:
                from vllm_safe_sampler.worker.fused_sampler import FusedSampler

                adopt(self.sampler, FusedSampler)

    def note_new_weights(self) -> None:
        self.awaits_weights = False
        self.findings.scan_model()

    @override
    def load_model(self, *args: Any, **kwargs: Any) -> None:
        """Loading again builds new samplers, which would be unprotected."""
        if self.sampler is not None:
            self.masked_token_ids = self.sampler.masked_token_ids
        super().load_model(*args, **kwargs)
        self._protect_sampling()
        self.choose_sampling(fuses=self._fuses)
        self.note_new_weights()

    @override
    def reload_weights(self, *args: Any, **kwargs: Any) -> None:
        super().reload_weights(*args, **kwargs)
        self.note_new_weights()

    @override
    def sample_tokens(self, grammar_output: "GrammarOutput | None") -> Any:
        if self.sampler is not None:
            self.sampler.end_step()  # After a step that raised, its verdicts would still be there.
        result = super().sample_tokens(grammar_output)
        output = getattr(result, "output", result)  # KV checksums wrap it.
        if isinstance(output, AsyncOutput):
            updating = self._worker._weight_update_active or self.awaits_weights
            prompt_verdicts = self.prompt_logprobs_worker.take_verdicts()
            adopt(output, ReportingOutput).set_up(prompt_verdicts, self.refusals, updating)
        return result

    def _protect_sampling(self) -> None:
        if self.sampler is None:  # An early pipeline stage.
            return
        for stock in type(self.sampler), type(self.rejection_sampler):
            is_vllms = stock.__module__.startswith(("vllm.", "builtins"))
            if not is_vllms or stock.__name__ not in _GUARDABLE:
                raise UnprotectedError(f"the model samples with its own {stock.__name__}")
        sampler = adopt(self.sampler, SafeSampler)
        # The runner would apply this mask before the sampler has seen the logits.
        sampler.set_up(self.masked_token_ids, bool(self.model_config.logits_processors))
        self.masked_token_ids = None
        adopt(self.structured_outputs_worker, _JudgeBeforeGrammar).set_up(sampler.judge)
        adopt(self.prompt_logprobs_worker, SafePromptLogprobsWorker).set_up(sampler.guard)
        if self.rejection_sampler is not None:
            from vllm_safe_sampler.worker.speculation import SafeRejectionSampler

            speculating = adopt(self.rejection_sampler, SafeRejectionSampler)
            speculating.set_up(self.batch_sharder is not None, self.decode_query_len)


class _JudgeBeforeGrammar(StructuredOutputsWorker):
    def set_up(self, judge: Callable[[torch.Tensor], torch.Tensor]) -> None:
        self._judge = judge

    @override
    def apply_grammar_bitmask(self, logits: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        self._judge(logits)  # The mask could hide a dead shard.
        return super().apply_grammar_bitmask(logits, *args, **kwargs)
