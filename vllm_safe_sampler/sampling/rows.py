"""A batch's sampling parameters and logits, as the fused kernels take them."""

from typing import NamedTuple

import torch

_VLLM_PADDING = 64  # vLLM's logits are a view of rows padded to a multiple of this.


class RowParams(NamedTuple):
    """Row `i` uses entry `slots[i]` of each table, so that a caller gathers nothing per step.

    Every tensor is contiguous and readable from the logits' device.
    """

    slots: torch.Tensor  # int32 or int64, one per row
    positions: torch.Tensor  # int64, one per row: with the seed, it selects the noise
    temperature: torch.Tensor  # float32; 0 is greedy
    seeds: torch.Tensor  # int64
    # None where no row of this batch uses the filter.
    top_k: torch.Tensor | None = None  # int32; the vocabulary size or more is off
    top_p: torch.Tensor | None = None  # float32; 1 is off
    min_p: torch.Tensor | None = None  # float32; 0 is off


def padded_copy(logits: torch.Tensor, padding: float | None = None) -> torch.Tensor:
    """A copy with the layout of vLLM's logits. Triton compiles a kernel for each layout."""
    num_rows, vocab_size = logits.shape
    padded = logits.new_empty(num_rows, vocab_size + -vocab_size % _VLLM_PADDING)
    if padding is not None:
        padded.fill_(padding)
    return padded[:, :vocab_size].copy_(logits)
