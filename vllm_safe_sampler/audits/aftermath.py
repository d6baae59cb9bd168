"""What follows from an audit: a count, and for a mismatch a log line and an eviction."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING

from vllm.v1.core.kv_cache_utils import get_block_hash

from vllm_safe_sampler import settings
from vllm_safe_sampler.contract.audits import Audit, Outcome
from vllm_safe_sampler.engine.fault_log import RateLimitedLog

if TYPE_CHECKING:
    from vllm.v1.core.kv_cache_manager import KVCacheManager
    from vllm.v1.request import Request

    from vllm_safe_sampler.audits.jobs import Case


class Aftermath:
    def __init__(self, kv_cache_manager: KVCacheManager) -> None:
        self._manager = kv_cache_manager
        self._log = RateLimitedLog()
        self._news: Counter[Audit] = Counter()

    def conclude(self, case: Case, audit: Audit) -> None:
        self.count(audit)
        if audit.outcome != Outcome.MISMATCH:
            return
        notes = [
            f"{case.num_cached_tokens} of its prompt tokens came from a cache, and it "
            f"{'had' if case.had_drafts else 'had no'} speculative drafts"
        ]
        if self._manager.enable_caching and not settings.only_observes():
            notes.append(f"{self._evict_prefix(case.request)} cached blocks were evicted")
        event = f"audit mismatch from output position {audit.position}, by {audit.gap:.2g} nats"
        self._log.write(case.request, event, lambda: notes)

    def count(self, audit: Audit) -> None:
        # With two digits there are only so many, however long nobody asks.
        gap = None if audit.gap is None else float(f"{audit.gap:.2g}")
        self._news[audit._replace(gap=gap, position=None)] += 1

    def take_news(self) -> list[tuple[Audit, int]]:
        news, self._news = self._news, Counter()
        return list(news.items())

    def _evict_prefix(self, request: Request) -> int:
        """vLLM's own lookup stops at the first gap, and finds one of several copies of a block."""
        hashes, count = set(request.block_hashes), 0
        for pool in {group.block_pool for group in self._manager.coordinator.single_type_managers}:
            cached = (block for block in pool.blocks if block.block_hash is not None)
            block_ids = {it.block_id for it in cached if get_block_hash(it.block_hash) in hashes}
            pool.evict_blocks(block_ids)
            count += len(block_ids)
        return count
