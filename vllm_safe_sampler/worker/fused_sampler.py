"""Guards and samples in one kernel. Only a speed-up: without it, vLLM's own kernels sample."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from typing_extensions import override
from vllm.v1.worker.gpu.sample.gumbel import gumbel_sample

from vllm_safe_sampler.sampling import fused_reference
from vllm_safe_sampler.sampling.rows import RowParams
from vllm_safe_sampler.worker.sampler import SafeSampler

if TYPE_CHECKING:
    from vllm.v1.worker.gpu.buffer_utils import UvaBackedTensor


def draws_as_stock_does(device: torch.device) -> bool:
    """Our kernels compute vLLM's noise themselves. On flat rows, the noise alone picks a token."""
    logits = torch.zeros(2, 1024, device=device)
    slots = torch.arange(len(logits), device=device)
    params = RowParams(slots, slots + 3, torch.ones_like(logits[:, 0]), slots + (5 << 40))
    stock = gumbel_sample(
        logits,
        slots,
        params.temperature,
        params.seeds,
        params.positions,
        apply_temperature=False,
        is_drafting=False,
    )
    return torch.equal(stock.view(-1), fused_reference.fused_sample(logits, params)[0])


class FusedSampler(SafeSampler):
    @override
    def sample(
        self,
        logits: torch.Tensor,
        expanded_idx_mapping: torch.Tensor,
        idx_mapping: torch.Tensor,
        idx_mapping_np: np.ndarray,
        pos: torch.Tensor,
        *context: Any,
        return_logprobs: bool = False,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        batch: tuple[Any, ...] = (expanded_idx_mapping, idx_mapping, idx_mapping_np, pos, *context)
        # The fused kernel never writes out the processed logits.
        if return_logprobs and not self.logprobs_mode.startswith("raw_"):
            return super().sample(logits, *batch, return_logprobs=return_logprobs)

        params = self._row_params(expanded_idx_mapping, idx_mapping_np, pos)
        if self._masked.np[idx_mapping_np].any():
            self.judge(logits)
            if self._uses_processors[idx_mapping_np].any():
                logits = self.apply_sampling_params(logits, *batch, skip_top_k_top_p=True)
                # That has applied temperature and min-p. Only greedy or not is left to say.
                params = params._replace(temperature=params.temperature.sign(), min_p=None)
            else:
                self._recheck(logits, expanded_idx_mapping, idx_mapping_np)
        tokens, self._verdicts = self.kernels.fused_sample(
            logits, params, self._verdicts, flat_is_dead=True
        )
        return tokens, logits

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
