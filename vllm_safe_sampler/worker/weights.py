"""Finds NaN and infinity in the weights that a rank has loaded."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from vllm_safe_sampler.attach.seams import logger

_BLOCK_SIZE = 1 << 22  # Elements worked on at once: small enough to stay in cache.
_MAX_RUNS_SHOWN = 6
_MX_BLOCK_SIZE = 32  # Weights that share one scale.


@dataclass(frozen=True)
class Finding:
    """One tensor that is not finite. Rows count through the whole tensor, not this rank's shard."""

    tensor: str
    rows: tuple[tuple[int, int], ...]  # Runs of rows, first and last.
    num_nans: int
    num_infs: int
    rows_are_tokens: bool = False

    def __str__(self) -> str:
        counts = ((self.num_nans, "NaN"), (self.num_infs, "infinite"))
        what = " and ".join(f"{count:,} {kind}" for count, kind in counts if count)
        shown, rest = self.rows[:_MAX_RUNS_SHOWN], self.rows[_MAX_RUNS_SHOWN:]
        rows = ", ".join(str(a) if a == b else f"{a}-{b}" for a, b in shown)
        if rest:
            rows += f" and {sum(b - a + 1 for a, b in rest):,} more"
        unit = "token id" if self.rows_are_tokens else "row"
        return f"{self.tensor}: {what} in {unit}{'' if rows.isdigit() else 's'} {rows}"


class _Weight(NamedTuple):
    name: str
    values: Any  # A tensor, once `_readable` has passed it.
    layer: Any


def scan_model(model: torch.nn.Module) -> list[Finding]:
    """Scan the parameters and quantisation scales that kernels read."""
    from vllm.model_executor.utils import kernel_parameters

    def weights() -> Iterator[_Weight]:
        for prefix, layer in model.named_modules():
            # Other buffers are derived tables, masks and bounds, where infinity is normal.
            scales = {name: it for name, it in layer._buffers.items() if "scale" in name}
            for name, tensor in (kernel_parameters(layer) | scales).items():
                name = f"{prefix}.{name}".replace(".base_layer", "").lstrip(".")
                yield _Weight(name, tensor, layer)

    return _scan(weights())


def scan_lora(lora_model: Any) -> list[Finding]:
    """Scan an adapter as vLLM has read it, before it is packed or sharded."""
    return _scan(
        _Weight(f"{prefix}.{name}", getattr(module, name, None), None)
        for prefix, module in (lora_model.loras | lora_model.modules_to_save).items()
        for name in ("lora_a", "lora_b", "weight", "bias")
    )


def _scan(weights: Iterable[_Weight]) -> list[Finding]:
    """Screen everything with one read and one wait per device, then look closely at suspects."""
    screened: dict[torch.device, list[tuple[_Weight, torch.Tensor]]] = defaultdict(list)
    seen = set()
    for stored in weights:
        try:
            for weight in _readable(stored):
                values = weight.values
                key = (values.device, values.data_ptr(), values.shape, values.stride())
                if key not in seen:
                    seen.add(key)
                    screened[values.device].append((weight, _screen(values)))
        except Exception as error:  # A scan must never cost anyone their load.
            logger.debug("safe sampler: cannot scan %s: %r", stored.name, error)
    findings = []
    for results in screened.values():
        finite = torch.stack([total for _, total in results]).isfinite().tolist()
        findings += [_examine(it) for (it, _), ok in zip(results, finite, strict=True) if not ok]
    return [finding for finding in findings if finding]


def _readable(weight: _Weight) -> Iterator[_Weight]:
    """The plain floating-point tensors behind a weight, each with its rows first."""
    name, values, layer = weight
    if not isinstance(values, torch.Tensor) or values.is_meta or not values.numel():
        return
    if is_traceable_wrapper_subclass(values):  # As torchao's, which holds data and scales.
        for part in values.__tensor_flatten__()[0]:
            yield from _readable(_Weight(f"{name}.{part}", getattr(values, part), layer))
        return
    values = torch.atleast_1d(values.data.as_subclass(torch.Tensor))
    if _holds_exponents(name, values, layer):
        values = values.view(torch.float8_e8m0fnu)
    if not values.is_floating_point() or values.dtype == torch.float4_e2m1fn_x2:
        return
    if values.untyped_storage().nbytes():  # Offloading frees the storage and keeps the shape.
        transposed = values.dim() == 2 and not values.is_contiguous() and values.T.is_contiguous()
        yield _Weight(name, values.T if transposed else values, layer)


def _holds_exponents(name: str, values: torch.Tensor, layer: torch.nn.Module | None) -> bool:
    """Whether these are the E8M0 scales of an MX format, stored under another dtype."""
    if not name.endswith("weight_scale"):
        return False
    if values.dtype != torch.float8_e4m3fn:
        return values.dtype == torch.uint8
    # For TRT-LLM's MoE, vLLM views them as E4M3, where a scale of 1 reads as NaN. NVFP4's scales
    # really are E4M3, but each covers 16 four-bit weights, and one of MXFP4's covers 32.
    packed = getattr(layer, name.rpartition(".")[2].removesuffix("_scale"), None)
    return (
        isinstance(packed, torch.Tensor)
        and packed.dtype in (torch.uint8, torch.float4_e2m1fn_x2)
        and 2 * packed.numel() == _MX_BLOCK_SIZE * values.numel()
    )


def _screen(values: torch.Tensor) -> torch.Tensor:
    """A number that is finite only if all the values are."""
    if values.itemsize > 1:
        # Rows first, so that healthy float16 values do not add up to infinity.
        return values.sum(dim=-1).sum(dtype=torch.float32)
    # torch cannot reduce float8, but a non-finite code is an extreme signed or unsigned byte.
    signed_extreme = torch.amin if "fnuz" in str(values.dtype) else torch.amax
    extremes = []
    for _, block in _blocks(values):
        extremes.append(block.view(torch.uint8).amax())
        extremes.append(signed_extreme(block.view(torch.int8)).view(torch.uint8))
    return torch.stack(extremes).view(values.dtype).float().abs().amax()


def _blocks(values: torch.Tensor) -> Iterator[tuple[slice, torch.Tensor]]:
    """Views of bounded size that cover the values, and the rows that each belongs to."""
    step = _BLOCK_SIZE * len(values) // values.numel()
    if step:
        for start in range(0, len(values), step):
            yield slice(start, start + step), values[start : start + step]
        return
    for row, large in enumerate(values):
        for _, block in _blocks(large):
            yield slice(row, row + 1), block[None]


def _examine(weight: _Weight) -> Finding | None:
    name, values, layer = weight
    # An attention sink of -inf is how a head has none.
    allows_minus_inf = values.dim() == 1 and "sink" in name.rpartition(".")[2]
    counts = torch.zeros(len(values), 2, dtype=torch.int64, device=values.device)
    for rows, block in _blocks(values):
        if block.is_cpu and _screen(block).isfinite():  # On a GPU, asking costs more than counting.
            continue
        block = (block.float() if block.itemsize == 1 else block).reshape(len(block), -1)
        counts[rows, 0] += block.isnan().sum(dim=1)
        counts[rows, 1] += (block.isposinf() if allows_minus_inf else block.isinf()).sum(dim=1)
    counts = counts.cpu()
    numbers = _row_numbers(layer, len(values))
    bad = counts.any(dim=1) & (numbers >= 0)
    if not bad.any():
        return None
    num_nans, num_infs = counts[bad].sum(dim=0).tolist()
    are_tokens = len(values) == getattr(layer, "num_embeddings_per_partition", None)
    return Finding(name, _runs(numbers[bad].tolist()), num_nans, num_infs, are_tokens)


def _row_numbers(layer: Any, count: int) -> torch.Tensor:
    """Where each row of this rank's shard lies in the whole tensor; -1 for unused padding."""
    from vllm.model_executor.layers.linear import ColumnParallelLinear

    if count == getattr(layer, "num_embeddings_per_partition", None):
        shard, numbers = layer.shard_indices, torch.full((count,), -1)
        own = torch.arange(shard.org_vocab_start_index, shard.org_vocab_end_index)
        added = torch.arange(shard.added_vocab_start_index, shard.added_vocab_end_index)
        numbers[: len(own)] = own
        numbers[shard.num_org_elements_padded :][: len(added)] = added
        return numbers
    if not isinstance(layer, ColumnParallelLinear) or count != sum(layer.output_partition_sizes):
        return torch.arange(count)
    parts, start = [], 0
    for index, size in enumerate(layer.output_partition_sizes):  # As q, k and v in one tensor.
        copies = getattr(layer, "num_kv_head_replicas", 1) if index else 1
        parts.append(torch.arange(size) + start + layer.tp_rank // copies * size)
        start += layer.tp_size // copies * size
    return torch.cat(parts)


def _runs(rows: list[int]) -> tuple[tuple[int, int], ...]:
    groups = itertools.groupby(enumerate(rows), key=lambda pair: pair[1] - pair[0])
    runs = ([row for _, row in group] for _, group in groups)
    return tuple((run[0], run[-1]) for run in runs)
