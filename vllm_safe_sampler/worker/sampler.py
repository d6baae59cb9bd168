"""vLLM's sampler, with a verdict for every row."""

from __future__ import annotations

from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from typing_extensions import override
from vllm.v1.worker.gpu.buffer_utils import UvaBackedTensor
from vllm.v1.worker.gpu.sample.sampler import Sampler

from vllm_safe_sampler.sampling import kernels
from vllm_safe_sampler.worker.parameters import starts_processors

if TYPE_CHECKING:
    from vllm.sampling_params import SamplingParams
    from vllm.v1.worker.gpu.input_batch import InputBatch
    from vllm.v1.worker.gpu.sample.output import SamplerOutput


class SafeSampler(Sampler):
    """Judges the model's logits, judges masked rows again, and samples only from sound rows.

    A step's verdicts leave in `SamplerOutput.num_nans`, which vLLM copies to the host for us.
    """

    _verdicts: torch.Tensor | None = None  # This step's, once its logits have been judged.

    def set_up(self, masked_token_ids: torch.Tensor | None, has_custom_processors: bool) -> None:
        self.kernels: ModuleType = kernels
        self.masked_token_ids = masked_token_ids
        self._has_custom_processors = has_custom_processors
        num_slots = len(self.needs_logits_processing)
        # Per slot: whether it needs more than temperature and filters, and any mask at all.
        self._uses_processors = np.zeros(num_slots, dtype=bool)
        self._masked = UvaBackedTensor(num_slots, dtype=torch.bool)
        self.end_step()

    def note_requests(self, by_slot: dict[int, SamplingParams]) -> None:
        """Call this once vLLM has added them."""
        for slot, params in by_slot.items():
            # Stock runs custom processors whenever it processes a row, asked for or not.
            self._uses_processors[slot] = self.needs_logits_processing[slot] and (
                self._has_custom_processors or starts_processors(params)
            )
            self._masked.np[slot] = (
                self._uses_processors[slot]
                or params.structured_outputs is not None
                or self.masked_token_ids is not None
            )
        self._masked.copy_to_uva()

    @override
    def __call__(self, logits: torch.Tensor, input_batch: InputBatch) -> SamplerOutput:
        self.compute_nans = False
        output = super().__call__(logits, input_batch)
        output.num_nans = self.end_step()
        return output

    def guard(self, logits: torch.Tensor) -> torch.Tensor:
        """Also for logits that no token is sampled from: a prompt's, and a drafter's."""
        return self.kernels.guard(logits, flat_is_dead=True)

    def judge(self, logits: torch.Tensor) -> torch.Tensor:
        """Take the model's verdicts, once a step, before anything overwrites its logits."""
        if self._verdicts is None:
            self._verdicts = self.guard(logits)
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
        expanded_idx_mapping: torch.Tensor,
        idx_mapping: torch.Tensor,
        idx_mapping_np: np.ndarray,
        *context: Any,
        skip_top_k_top_p: bool = False,
    ) -> torch.Tensor:
        self.judge(logits)
        batch = expanded_idx_mapping, idx_mapping, idx_mapping_np, *context
        logits = super().apply_sampling_params(logits, *batch, skip_top_k_top_p=True)
        # Top-k and top-p keep at least one token, and may keep none if given NaN.
        self._recheck(logits, expanded_idx_mapping, idx_mapping_np)
        if skip_top_k_top_p:
            return logits
        return self.sampling_states.apply_top_k_top_p(logits, expanded_idx_mapping, idx_mapping_np)

    def _recheck(self, logits: torch.Tensor, slots: torch.Tensor, slots_np: np.ndarray) -> None:
        # The rejection sampler brings a step's rows in consecutive chunks.
        start = self._rows_rechecked
        self._rows_rechecked += len(logits)
        if self._masked.np[slots_np].any():
            verdicts = self.judge(logits)[start : self._rows_rechecked]
            self.kernels.recheck(logits, verdicts, self._masked.gpu[slots])
