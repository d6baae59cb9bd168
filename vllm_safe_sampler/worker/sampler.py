"""vLLM's sampler, with a verdict for every row."""

from types import ModuleType
from typing import Any

import numpy as np
import torch
from typing_extensions import override
from vllm.config.model import PROCESSED_LOGPROBS_MODES
from vllm.sampling_params import SamplingParams
from vllm.v1.worker.gpu.buffer_utils import UvaBackedTensor
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.sample.output import SamplerOutput
from vllm.v1.worker.gpu.sample.sampler import Sampler
from vllm.v1.worker.gpu.sample.states import SamplingStates

from vllm_safe_sampler.attach.seams import adopt
from vllm_safe_sampler.sampling import kernels
from vllm_safe_sampler.sampling.rows import RowParams


class SafeSampler(Sampler):
    """Judges the model's logits, judges masked rows again, and samples only from sound rows.

    A step's verdicts leave in `SamplerOutput.num_nans`, which vLLM copies to the host for us.
    """

    _verdicts: torch.Tensor | None = None  # This step's, once its logits have been judged.

    def set_up(self, masked_token_ids: torch.Tensor | None, has_custom_processors: bool) -> None:
        """Stands in for `__init__`: vLLM builds the sampler, and we adopt it."""
        self.kernels: ModuleType = kernels
        self.fuses = False
        self.masked_token_ids = masked_token_ids
        self.has_custom_processors = has_custom_processors
        num_slots = self.sampling_states.max_num_reqs
        # Per slot: whether it needs more than temperature and filters, and any mask at all.
        self.uses_processors = np.zeros(num_slots, dtype=bool)
        self.masked = UvaBackedTensor(num_slots, dtype=torch.bool)
        adopt(self.sampling_states, _QuietFilters)
        self.end_step()

    @override
    def add_request(self, req_idx: int, sampling_params: SamplingParams) -> None:
        super().add_request(req_idx, sampling_params)
        # Stock runs custom processors whenever it processes a row, asked for or not.
        self.uses_processors[req_idx] = self.may_mask_logits[req_idx] or (
            self.has_custom_processors and self.needs_logits_processing[req_idx]
        )
        self.may_mask_logits[req_idx] |= SamplingStates.masks_logits(self.sampling_states, req_idx)
        self.masked.np[req_idx] = (
            self.uses_processors[req_idx]
            or sampling_params.structured_outputs is not None
            or self.masked_token_ids is not None
        )

    @override
    def apply_staged_writes(self) -> None:
        super().apply_staged_writes()
        self.masked.copy_to_uva()

    @override
    def __call__(self, logits: torch.Tensor, input_batch: InputBatch) -> SamplerOutput:
        self.compute_nans = False
        output = super().__call__(logits, input_batch)
        output.num_nans = self.end_step()
        return output

    def judge(self, logits: torch.Tensor) -> torch.Tensor:
        """Take the model's verdicts, once a step, before anything overwrites its logits."""
        if self._verdicts is None:
            self._verdicts = self.kernels.guard(logits)
            if self.masked_token_ids is not None:
                logits.index_fill_(-1, self.masked_token_ids, -torch.inf)
        return self._verdicts

    def end_step(self) -> torch.Tensor | None:
        verdicts, self._verdicts = self._verdicts, None
        self._rows_rechecked = 0
        # True between steps makes batch-sharded sampling gather the verdicts.
        # During a step it would make the stock sampler count NaNs as well.
        self.compute_nans = True
        return verdicts

    @override
    def apply_sampling_params(
        self,
        logits: torch.Tensor,
        slots: torch.Tensor,
        idx_mapping: torch.Tensor,
        idx_mapping_np: np.ndarray,
        *context: Any,
        skip_top_k_top_p: bool = False,
    ) -> torch.Tensor:
        self.judge(logits)
        logits = super().apply_sampling_params(
            logits, slots, idx_mapping, idx_mapping_np, *context, skip_top_k_top_p=True
        )
        # Top-k and top-p keep at least one token, and may keep none if given NaN.
        self._recheck(logits, slots, idx_mapping_np)
        if skip_top_k_top_p:
            return logits
        return self.sampling_states.apply_top_k_top_p(logits, slots, idx_mapping_np)

    @override
    def sample(
        self,
        logits: torch.Tensor,
        slots: torch.Tensor,
        idx_mapping: torch.Tensor,
        idx_mapping_np: np.ndarray,
        pos: torch.Tensor,
        *context: Any,
        return_logprobs: bool = False,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        batch: tuple[Any, ...] = (slots, idx_mapping, idx_mapping_np, pos, *context)
        # The fused kernel never writes out the processed logits.
        if not self.fuses or (return_logprobs and self.logprobs_mode in PROCESSED_LOGPROBS_MODES):
            return super().sample(logits, *batch, return_logprobs=return_logprobs)

        params = self._row_params(slots, idx_mapping_np, pos)
        if self.masked.np[idx_mapping_np].any():
            self.judge(logits)
            if self.uses_processors[idx_mapping_np].any():
                logits = self.apply_sampling_params(logits, *batch, skip_top_k_top_p=True)
                # That has applied temperature and min-p. Only greedy or not is left to say.
                params = params._replace(temperature=params.temperature.sign(), min_p=None)
            else:
                self._recheck(logits, slots, idx_mapping_np)
        tokens, self._verdicts = kernels.fused_sample(logits, params, self._verdicts)
        return tokens, logits

    def _recheck(self, logits: torch.Tensor, slots: torch.Tensor, slots_np: np.ndarray) -> None:
        # The rejection sampler brings a step's rows in consecutive chunks.
        start = self._rows_rechecked
        self._rows_rechecked += len(logits)
        if self.masked.np[slots_np].any():
            verdicts = self.judge(logits)[start : self._rows_rechecked]
            self.kernels.recheck(logits, verdicts, self.masked.gpu[slots])

    def _row_params(
        self, slots: torch.Tensor, slots_np: np.ndarray, pos: torch.Tensor
    ) -> RowParams:
        states = self.sampling_states

        def if_used(table: UvaBackedTensor, off: float) -> torch.Tensor | None:
            return table.gpu if (table.np[slots_np] != off).any() else None

        return RowParams(
            slots,
            pos,
            states.temperature.gpu,
            states.seeds.gpu,
            top_k=if_used(states.top_k, states.vocab_size),
            top_p=if_used(states.top_p, 1),
            min_p=if_used(states.min_p, 0),
        )


class _QuietFilters(SamplingStates):
    """Leaves the filters out of `may_mask_logits`, so that it tells whether a processor is on."""

    @override
    def masks_logits(self, req_idx: int) -> bool:
        return False
