"""Puts the safe sampler into one rank's model runner, when the engine asks."""

from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch
from typing_extensions import override
from vllm.v1.worker.gpu.async_utils import AsyncOutput
from vllm.v1.worker.gpu.structured_outputs import StructuredOutputsWorker

from vllm_safe_sampler.attach.seams import UnprotectedError, adopt
from vllm_safe_sampler.sampling import kernels
from vllm_safe_sampler.worker.intake import ContainingRunner
from vllm_safe_sampler.worker.output import ReportingOutput
from vllm_safe_sampler.worker.prompt_logprobs import SafePromptLogprobsWorker
from vllm_safe_sampler.worker.sampler import SafeSampler
from vllm_safe_sampler.worker.updates import ScanningRunner

if TYPE_CHECKING:
    from vllm.v1.core.sched.output import GrammarOutput

# Any other may ignore the logits. By name, so that no feature is imported only to be compared.
_GUARDABLE = ("Sampler", "GPUWatermarkSampler", "RejectionSampler", "NoneType")


class SafeModelRunner(ScanningRunner, ContainingRunner):
    masked_token_ids: torch.Tensor | None

    def set_up(self, rank: int, only_observes: bool) -> None:
        self.set_up_intake(only_observes)
        self._guard: ModuleType = kernels
        self._fuses = False
        self._protect_sampling()
        self.set_up_scans(rank)

    def choose_sampling(self, *, guard: ModuleType | None = None, fuses: bool = False) -> None:
        self._guard, self._fuses = guard or self._guard, fuses
        if self.sampler is not None:
            self.sampler.kernels = OnCopies(self._guard) if self._only_observes else self._guard
            if fuses:
                from vllm_safe_sampler.worker.fused_sampler import FusedSampler

                adopt(self.sampler, FusedSampler)

    @override
    def load_model(self, *args: Any, **kwargs: Any) -> None:
        """Loading again builds new samplers, which would be unprotected."""
        if self.sampler is not None:
            self.masked_token_ids = self.sampler.masked_token_ids
        super().load_model(*args, **kwargs)
        self._protect_sampling()

    @override
    def sample_tokens(self, grammar_output: "GrammarOutput | None") -> Any:
        if self.sampler is not None:
            self.sampler.end_step()  # After a step that raised, its verdicts would still be there.
        result = super().sample_tokens(grammar_output)
        output = getattr(result, "output", result)  # KV checksums wrap it.
        if isinstance(output, AsyncOutput):
            prompt_verdicts = self.prompt_logprobs_worker.take_verdicts()
            adopt(output, ReportingOutput).set_up(
                prompt_verdicts, self.refusals, self.weights_discarded, self._only_observes
            )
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
        self.choose_sampling(fuses=self._fuses)
        adopt(self.structured_outputs_worker, _JudgeBeforeGrammar).set_up(sampler.judge)
        adopt(self.prompt_logprobs_worker, SafePromptLogprobsWorker).set_up(sampler.guard)
        if self.rejection_sampler is not None:
            from vllm_safe_sampler.worker.speculation import SafeRejectionSampler

            speculating = adopt(self.rejection_sampler, SafeRejectionSampler)
            sharded = self.batch_sharder is not None
            speculating.set_up(sharded, self.decode_query_len, self._only_observes)


class OnCopies:
    """Kernels for policy `observe`, which leave vLLM the logits as they were."""

    def __init__(self, kernels: ModuleType) -> None:
        self._kernels = kernels

    def guard(self, logits: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        return self._kernels.guard(logits.clone(), *args, **kwargs)

    def recheck(self, logits: torch.Tensor, *args: Any, **kwargs: Any) -> None:
        self._kernels.recheck(logits.clone(), *args, **kwargs)


class _JudgeBeforeGrammar(StructuredOutputsWorker):
    def set_up(self, judge: Callable[[torch.Tensor], torch.Tensor]) -> None:
        self._judge = judge

    @override
    def apply_grammar_bitmask(self, logits: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        self._judge(logits)  # The mask could hide a dead shard.
        return super().apply_grammar_bitmask(logits, *args, **kwargs)
