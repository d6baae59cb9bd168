"""Verdicts for steps that verify draft tokens."""

from __future__ import annotations

import inspect
from typing import TYPE_CHECKING, Any

import torch
from typing_extensions import override
from vllm.v1.worker.gpu.spec_decode.rejection_sampler import RejectionSampler

from vllm_safe_sampler.attach import releases
from vllm_safe_sampler.attach.seams import UnprotectedError
from vllm_safe_sampler.contract.verdict import Verdict
from vllm_safe_sampler.worker.output import BITS_PER_VERDICT

if TYPE_CHECKING:
    from vllm.v1.worker.gpu.input_batch import InputBatch
    from vllm.v1.worker.gpu.sample.output import SamplerOutput

MAX_SHARDED_ROWS = 31 // BITS_PER_VERDICT


class SafeRejectionSampler(RejectionSampler):
    """Reports a verdict for each request and each of its draft positions."""

    def set_up(self, batch_sharded: bool, rows_per_request: int, only_observes: bool) -> None:
        if batch_sharded and rows_per_request > MAX_SHARDED_ROWS:
            raise UnprotectedError(
                f"batch-sharded sampling has room for {MAX_SHARDED_ROWS - 1} speculative tokens"
            )
        self._batch_sharded, self._only_observes = batch_sharded, only_observes
        self._verify_signature = inspect.signature(super()._verify)
        self._drafts_parameter = releases.verified_drafts_parameter(self._verify_signature)

    @override
    def __call__(
        self, logits: torch.Tensor, input_batch: InputBatch, *args: Any, **kwargs: Any
    ) -> SamplerOutput:
        self.sampler.judge(logits)
        self.sampler.compute_nans = False
        output = super().__call__(logits, input_batch, *args, **kwargs)
        verdicts = self.sampler.end_step()
        if self._batch_sharded:
            output.num_nans = verdicts << BITS_PER_VERDICT * input_batch.expanded_local_pos
        else:
            # A short request reads on into its neighbour's rows, past any token that it sampled.
            offsets = torch.arange(output.sampled_token_ids.shape[1], device=logits.device)
            rows = input_batch.cu_num_logits[: input_batch.num_reqs, None] + offsets
            output.num_nans = verdicts[rows.clamp_(max=len(verdicts) - 1)]
        return output

    @override
    def _verify(self, *args: Any, **kwargs: Any) -> Any:
        """A draft from unsound logits is withdrawn: its NaN would spoil the target's resampling."""
        call = self._verify_signature.bind(*args, **kwargs).arguments
        if call["draft_logits"] is not None and not self._only_observes:
            slots, local_pos = call["expanded_idx_mapping"], call["expanded_local_pos"]
            draft_logits, rows = releases.draft_logits_by_slot(call["draft_logits"], slots)
            steps = local_pos.clamp(max=draft_logits.shape[1] - 1)
            unsound = self.sampler.guard(draft_logits[rows, steps]) != Verdict.HEALTHY
            # A greedy request ignores its drafts' logits.
            samples = self.sampler.sampling_states.temperature.gpu[slots] != 0
            # Row i's draft is the input of row i + 1, if that row is the same request's.
            withdrawn = unsound.roll(1) & (local_pos > 0) & samples
            call[self._drafts_parameter] = call[self._drafts_parameter].masked_fill(withdrawn, -1)
        return super()._verify(**call)
