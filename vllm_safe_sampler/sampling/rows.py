"""The sampling parameters of a batch, as the fused kernels take them."""

from typing import NamedTuple

import torch


class RowParams(NamedTuple):
    """Row `i` uses entry `slots[i]` of each table, so that a caller gathers nothing per step.

    Every tensor is contiguous and readable from the logits' device.
    """

    slots: torch.Tensor  # int32 or int64, one per row
    positions: torch.Tensor  # int64, one per row: with the seed, it selects the noise
    temperature: torch.Tensor  # float32; 0 is greedy
    seeds: torch.Tensor  # int64
    # None where no row of this batch uses the filter.
    top_k: torch.Tensor | None = None  # int32; the vocabulary size is off
    top_p: torch.Tensor | None = None  # float32; 1 is off
    min_p: torch.Tensor | None = None  # float32; 0 is off
