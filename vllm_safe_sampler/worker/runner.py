"""Puts the safe sampler into one rank's model runner, when the engine asks."""

from typing import Any

import torch
from typing_extensions import override
from vllm.v1.watermarking.gpu_sampler import GPUWatermarkSampler
from vllm.v1.worker.gpu.async_utils import AsyncOutput
from vllm.v1.worker.gpu.sample.sampler import Sampler
from vllm.v1.worker.gpu.spec_decode.rejection_sampler import RejectionSampler
from vllm.v1.worker.gpu.structured_outputs import StructuredOutputsWorker
from vllm.v1.worker.gpu_worker import Worker

from vllm_safe_sampler.attach.seams import UnprotectedError, adopt
from vllm_safe_sampler.worker.intake import ContainingRunner
from vllm_safe_sampler.worker.output import ReportingOutput
from vllm_safe_sampler.worker.prompt_logprobs import SafePromptLogprobsWorker
from vllm_safe_sampler.worker.sampler import SafeSampler
from vllm_safe_sampler.worker.speculation import MAX_SHARDED_ROWS, SafeRejectionSampler

_GUARDABLE = (Sampler, GPUWatermarkSampler, RejectionSampler, type(None))


class SafeWorker(Worker):
    """Knows when its weights are not meant to be valid, so that readiness is not judged on them."""

    awaits_weights = False

    @override
    def sleep(self, level: int = 1, **kwargs: Any) -> None:
        self.awaits_weights |= level == 2  # Discards them, and `wake_up` may precede the reload.
        super().sleep(level, **kwargs)


class SafeModelRunner(ContainingRunner):
    worker: Any
    masked_token_ids: torch.Tensor | None

    def protect_sampling(self) -> None:
        if self.sampler is None:  # An early pipeline stage.
            return
        for stock in self.sampler, self.rejection_sampler:
            if type(stock) not in _GUARDABLE:
                raise UnprotectedError(f"the model samples with its own {type(stock).__name__}")
        sampler = adopt(self.sampler, SafeSampler, needs=("compute_nans", "may_mask_logits"))
        # The runner would apply this mask before the sampler has seen the logits.
        sampler.set_up(self.masked_token_ids, bool(self.model_config.logits_processors))
        self.masked_token_ids = None
        adopt(self.structured_outputs_worker, _JudgeBeforeGrammar).sampler = sampler
        prompt_logprobs = adopt(self.prompt_logprobs_worker, SafePromptLogprobsWorker)
        prompt_logprobs.guard = lambda logits: sampler.kernels.guard(logits)
        prompt_logprobs.pending = []
        if self.rejection_sampler is not None:
            sharded = self.batch_sharder is not None
            if sharded and self.decode_query_len > MAX_SHARDED_ROWS:
                raise UnprotectedError(
                    f"batch-sharded sampling has room for {MAX_SHARDED_ROWS - 1} speculative tokens"
                )
            adopt(self.rejection_sampler, SafeRejectionSampler).batch_sharded = sharded

    @override
    def load_model(self, *args: Any, **kwargs: Any) -> None:
        """Loading again builds new samplers, which would be unprotected."""
        if self.sampler is not None:
            self.masked_token_ids, fuses = self.sampler.masked_token_ids, self.sampler.fuses
        super().load_model(*args, **kwargs)
        self.protect_sampling()
        if self.sampler is not None:
            self.sampler.fuses = fuses
        self._weights_changed()

    @override
    def on_target_weights_replaced(self) -> None:
        """Reached by `reload_weights` and by `finish_weight_update`."""
        super().on_target_weights_replaced()
        self._weights_changed()

    def _weights_changed(self) -> None:
        self.worker.awaits_weights = False
        self.worker.safe_sampler_findings.scan_model()

    @override
    def sample_tokens(self, grammar_output: Any) -> Any:
        if self.sampler is not None:
            self.sampler.end_step()  # A step that raised must not vouch for this one's logits.
        result = super().sample_tokens(grammar_output)
        output = getattr(result, "output", result)  # KV checksums wrap it.
        if isinstance(output, AsyncOutput):
            output.__class__ = ReportingOutput
            updating = self.worker._weight_update_active or self.worker.awaits_weights
            prompt_logprobs = self.prompt_logprobs_worker
            output.set_up(prompt_logprobs.pending, self.refusals, updating)
            prompt_logprobs.pending = []
        return result


class _JudgeBeforeGrammar(StructuredOutputsWorker):
    sampler: SafeSampler

    @override
    def apply_grammar_bitmask(self, logits: torch.Tensor, *args: Any) -> None:
        self.sampler.judge(logits)  # The mask could hide a dead shard.
        super().apply_grammar_bitmask(logits, *args)
