"""Verdicts for steps that verify draft tokens."""

from typing import Any

import torch
from typing_extensions import override
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.sample.output import SamplerOutput
from vllm.v1.worker.gpu.spec_decode.draft_logits import DraftLogitsCache
from vllm.v1.worker.gpu.spec_decode.rejection_sampler import RejectionSampler

from vllm_safe_sampler.contract.verdict import Verdict

# Batch-sharded sampling sums a request's rows into one int32, so each row gets its own bits.
BITS_PER_VERDICT = 2
MAX_SHARDED_ROWS = 31 // BITS_PER_VERDICT


class SafeRejectionSampler(RejectionSampler):
    """Reports a verdict for each request and each of its draft positions."""

    batch_sharded = False

    @override
    def __call__(self, logits: torch.Tensor, input_batch: InputBatch, *args: Any) -> SamplerOutput:
        self.sampler.judge(logits)
        self.sampler.compute_nans = False
        output = super().__call__(logits, input_batch, *args)
        verdicts = self.sampler.end_step()
        if self.batch_sharded:
            output.num_nans = verdicts << BITS_PER_VERDICT * input_batch.expanded_local_pos
        else:
            # A short request reads on into its neighbour's rows, past any token that it sampled.
            offsets = torch.arange(output.sampled_token_ids.shape[1], device=logits.device)
            rows = input_batch.cu_num_logits[: input_batch.num_reqs, None] + offsets
            output.num_nans = verdicts[rows.clamp_(max=len(verdicts) - 1)]
        return output

    @override
    def _verify(
        self,
        logits: torch.Tensor,
        draft_logits: DraftLogitsCache | None,
        draft_sampled: torch.Tensor,
        *batch: Any,
    ) -> Any:
        """A draft from unsound logits is withdrawn: its NaN would spoil the target's resampling."""
        if draft_logits is not None:
            *_, slots, local_pos, _ = batch
            samples = (
                self.sampler.sampling_states.temperature.gpu[slots] != 0
            )  # Greedy ignores them.
            if draft_logits.row_mapping is not None:
                slots = draft_logits.row_mapping[slots]
            steps = local_pos.clamp(max=draft_logits.values.shape[1] - 1)
            unsound = self.sampler.kernels.guard(draft_logits.values[slots, steps])
            # Row i's draft is the input of row i + 1, if that row is the same request's.
            withdrawn = (unsound.roll(1) != Verdict.HEALTHY) & (local_pos > 0) & samples
            draft_sampled = draft_sampled.masked_fill(withdrawn, -1)
        return super()._verify(logits, draft_logits, draft_sampled, *batch)
