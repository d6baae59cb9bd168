"""Keeps NaN in the caches from outliving the request that wrote it."""

from itertools import chain
from typing import Any

from vllm_safe_sampler.attach.seams import require


def zero_new_blocks(kv_cache_config: Any) -> None:
    """Have vLLM zero each block as it allocates it, as it does for hybrid models.

    Kernels may read a block's unused slots and weight them by 0, which NaN survives. Zeroing
    only after a verdict would miss requests that were cancelled before they got one.
    """
    require(kv_cache_config, "needs_kv_cache_zeroing")
    kv_cache_config.needs_kv_cache_zeroing = True


def suspect_blocks(manager: Any, request: Any) -> set[int]:
    """The blocks that a request holds, and those that it left in the prefix cache if preempted."""
    held = chain.from_iterable(manager.get_block_ids(request.request_id))
    if not manager.enable_caching:
        return set(held)
    cached, *_ = manager.coordinator.find_longest_cache_hit(
        request.block_hashes, request.num_tokens, request.num_tokens
    )
    return {*held, *(block.block_id for block in chain.from_iterable(cached))}


def evict_encoder_outputs(manager: Any, request: Any) -> set[str]:
    """A NaN in an image's embedding would fail the retry, and every request with that image."""
    # Encoder-decoder models cache nothing, and an entry in use is its user's to evict.
    unused = getattr(manager, "freeable", ())
    evicted = {it.identifier for it in request.mm_features if it.identifier in unused}
    for identifier in evicted:
        manager._evict(identifier, report=True)
    return evicted
