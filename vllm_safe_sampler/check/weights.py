"""Writes faults into weights, in place: CUDA graphs and compiled code read fixed addresses."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

import torch

from vllm_safe_sampler.contract.verdict import max_repairable_nans

if TYPE_CHECKING:
    from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding


class Overwrite:
    """Views of weights, filled with one value until `undo`."""

    @torch.inference_mode()
    def __init__(self, views: Iterable[torch.Tensor] = (), value: float = torch.nan) -> None:
        self._saved = [(view, view.to("cpu", copy=True)) for view in views]
        for view, _ in self._saved:
            view.fill_(value)

    @torch.inference_mode()
    def undo(self) -> None:
        for view, saved in self._saved:
            view.copy_(saved)
        self._saved = []


def token_rows(table: "VocabParallelEmbedding", token_ids: Iterable[int]) -> list[torch.Tensor]:
    """The rows that this rank holds of an embedding or a head, unless they are packed."""
    if (weight := _plain_weight(table)) is None:
        return []
    return [weight[token - _shard(table).start] for token in token_ids if token in _shard(table)]


def spoil_few_logits(
    head: "VocabParallelEmbedding", token_id: int, dtype: torch.dtype
) -> tuple[Overwrite, list[int]]:
    """Returns the tokens whose logits are now NaN: this one, or others in a quantised head."""
    views = token_rows(head, [token_id])
    if not views and token_id in _shard(head):
        # Kernels permute their scales, so only the logits can tell whose scale this is.
        views = [scale[(0,) * scale.ndim] for scale in _scales(head)]
    overwrite = Overwrite(views)
    spoiled = _nan_tokens(head, dtype)
    if len(spoiled) <= max_repairable_nans(head.org_vocab_size):
        return overwrite, spoiled
    overwrite.undo()  # One scale serves the whole tensor.
    return overwrite, []


def spoil_all_logits(head: "VocabParallelEmbedding", dtype: torch.dtype) -> tuple[Overwrite, bool]:
    """One column is enough, and spares a copy of the head. Returns whether it worked."""
    weight = _plain_weight(head)
    overwrite = Overwrite(_scales(head) if weight is None else [weight[:, 0]])
    return overwrite, len(_nan_tokens(head, dtype)) == len(_shard(head))


@torch.inference_mode()
def _nan_tokens(head: "VocabParallelEmbedding", dtype: torch.dtype) -> list[int]:
    """Asks the head's own kernel, which may read a repacked copy of what was written."""
    device = next(head.parameters()).device
    hidden_states = torch.ones(1, head.embedding_dim, dtype=dtype, device=device)
    logits = head.quant_method.apply(head, hidden_states)[0, : len(_shard(head))]
    return (logits.isnan().nonzero().flatten() + _shard(head).start).tolist()


def _shard(table: "VocabParallelEmbedding") -> range:
    return range(table.shard_indices.org_vocab_start_index, table.shard_indices.org_vocab_end_index)


def _plain_weight(table: "VocabParallelEmbedding") -> torch.Tensor | None:
    weight = getattr(table, "weight", None)
    if weight is None or not weight.is_floating_point():
        return None
    is_plain = weight.shape[1:] == (table.embedding_dim,) and len(weight) >= len(_shard(table))
    return weight.data if is_plain else None


def _scales(head: "VocabParallelEmbedding") -> list[torch.Tensor]:
    return [
        scale.data
        for name, scale in head.named_parameters()
        if name in ("scales", "weight_scale") and scale.is_floating_point()
    ]
