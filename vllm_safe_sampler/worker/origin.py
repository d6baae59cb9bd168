"""Finds the first value in a request's KV cache that is not finite.

NaN spreads to every later layer, and through masked attention even to earlier positions. So the
fault began in or just before the first layer that holds one, at that layer's first such position.
"""

from __future__ import annotations

import functools
import socket
from typing import TYPE_CHECKING

import torch

from vllm_safe_sampler.attach.seams import logger
from vllm_safe_sampler.contract.status import KVCacheOrigin

if TYPE_CHECKING:
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

_VALUES_AT_ONCE = 1 << 22  # A server has little free memory, and a request may be very long.
_NULL_BLOCK = 0  # Stands for the blocks that a sliding window has left behind.


def find_origin(
    runner: GPUModelRunner, rank: int, block_ids: list[list[int]], num_tokens: int
) -> KVCacheOrigin:
    """`block_ids` has the request's blocks in each KV cache group."""
    device = f"rank {rank} ({runner.device} on {socket.gethostname()})"
    try:
        return _search(runner, device, block_ids, num_tokens)
    except Exception as error:  # A log line must never cost anyone their engine.
        logger.debug("safe sampler: cannot read the KV cache: %r", error)
        return KVCacheOrigin(device, num_read=0, num_unread=1)


def _search(
    runner: GPUModelRunner, device: str, block_ids: list[list[int]], num_tokens: int
) -> KVCacheOrigin:
    from vllm.distributed.parallel_state import get_pp_group

    groups = runner.kv_cache_config.kv_cache_groups
    group_of = {name: index for index, group in enumerate(groups) for name in group.layer_names}
    pages_of = functools.cache(lambda group: _pages(runner, group, block_ids[group]))
    is_whole = runner.parallel_config.decode_context_parallel_size == 1
    num_read = num_unread = 0
    for depth, (name, layer) in enumerate(runner.compilation_config.static_forward_context.items()):
        if (group := group_of.get(name)) is None:
            continue
        pages, cache = pages_of(group), _as_floats(layer, runner.kernel_block_sizes[group])
        if cache is None or not is_whole or not pages or max(p or 0 for p in pages) >= len(cache):
            num_unread += 1
            continue
        num_read += 1
        position = first_bad_position(cache, pages)
        if position is not None and position < num_tokens:
            stage = get_pp_group().rank_in_group
            return KVCacheOrigin(device, num_read, num_unread, (stage, depth), name, position)
    return KVCacheOrigin(device, num_read, num_unread)


def _pages(runner: GPUModelRunner, group: int, block_ids: list[int]) -> list[int | None]:
    """A kernel may split each of the scheduler's blocks into smaller pages."""
    pages_per_block = runner.block_tables.block_sizes[group] // runner.kernel_block_sizes[group]
    return [
        block * pages_per_block + page if block != _NULL_BLOCK else None
        for block in block_ids
        for page in range(pages_per_block)
    ]


def _as_floats(layer: torch.nn.Module, page_size: int) -> torch.Tensor | None:
    """As [pages, ..., tokens, values]. None for Mamba's state, and packed or compressed caches."""
    cache = layer.kv_cache
    if not isinstance(cache, torch.Tensor) or cache.dim() < 3 or cache.shape[-2] != page_size:
        return None
    if cache.dtype == torch.uint8:  # How vLLM stores float8.
        from vllm.platforms import current_platform

        e4m3 = current_platform.fp8_dtype()
        dtypes = {"fp8": e4m3, "fp8_e4m3": e4m3, "fp8_e5m2": torch.float8_e5m2}
        cache = cache.view(dtypes.get(str(getattr(layer, "kv_cache_dtype", "")), torch.uint8))
    return cache if cache.is_floating_point() else None


def first_bad_position(cache: torch.Tensor, pages: list[int | None]) -> int | None:
    """`pages` are a request's rows of `cache`, in order, with None where it has no row any more."""
    places = [place for place, page in enumerate(pages) if page is not None]
    if not places:
        return None
    rows = torch.tensor([pages[place] for place in places], device=cache.device)
    is_finite = torch.cat(
        [
            cache.index_select(0, some).float().isfinite().movedim(-2, 1).flatten(2).all(dim=2)
            for some in rows.split(max(1, _VALUES_AT_ONCE // cache[0].numel()))
        ]
    )
    bad = (~is_finite).nonzero()
    if not len(bad):
        return None
    row, slot = bad[0].tolist()
    return places[row] * cache.shape[-2] + slot
