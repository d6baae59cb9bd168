"""Keeps NaN in the caches from outliving the request that wrote it."""

from __future__ import annotations

from typing import TYPE_CHECKING

from vllm.v1.kv_cache_interface import KVCacheConfig

from vllm_safe_sampler.attach import releases
from vllm_safe_sampler.attach.seams import adopt
from vllm_safe_sampler.engine.diagnosis import RequestKV

if TYPE_CHECKING:
    from vllm.v1.core.encoder_cache_manager import EncoderCacheManager
    from vllm.v1.core.kv_cache_manager import KVCacheManager
    from vllm.v1.request import Request


class _SettableConfig(KVCacheConfig):
    needs_kv_cache_zeroing = False  # Covers a read-only property.


def zero_new_blocks(kv_cache_config: KVCacheConfig) -> None:
    """Have vLLM zero each block as it allocates it, as it does for hybrid models.

    Kernels may read a block's unused slots and weight them by 0, which NaN survives. Zeroing
    only after a verdict would miss requests that were cancelled before they got one.
    """
    adopt(kv_cache_config, _SettableConfig).needs_kv_cache_zeroing = True


def held_by(manager: KVCacheManager, request: Request) -> RequestKV:
    block_ids = [list(held) for held in manager.get_block_ids(request.request_id)]
    return RequestKV(block_ids, request.num_computed_tokens, request.num_prompt_tokens)


def suspect_blocks(manager: KVCacheManager, request: Request) -> list[set[int]]:
    """For each KV cache group: the blocks that a request holds, or left cached if preempted."""
    by_group = [set(held) for held in manager.get_block_ids(request.request_id)]
    if manager.enable_caching:
        cached = releases.cached_blocks(manager.coordinator, request)
        for block_ids, blocks in zip(by_group, cached, strict=False):
            block_ids.update(block.block_id for block in blocks)
    return by_group


def evict_blocks(manager: KVCacheManager, by_group: list[set[int]]) -> None:
    """A block's id holds only in its group's pool, and HiSparse's host group has its own."""
    for group, block_ids in zip(manager.coordinator.single_type_managers, by_group, strict=False):
        group.block_pool.evict_blocks(block_ids)


def evict_encoder_outputs(manager: EncoderCacheManager, request: Request) -> set[str]:
    """A NaN in an image's embedding would fail the retry, and every request with that image."""
    # Encoder-decoder models cache nothing, and an entry in use is its user's to evict.
    unused = getattr(manager, "freeable", ())
    evicted = {item.identifier for item in request.mm_features if item.identifier in unused}
    for identifier in evicted:
        manager._evict(identifier, report=True)
    return evicted
