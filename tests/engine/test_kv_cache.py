import pytest

from tests.engine.scripted import BLOCK
from vllm_safe_sampler.contract.verdict import Verdict

pytestmark = pytest.mark.slow


def test_a_group_with_a_pool_of_its_own_is_evicted_from_that_pool(scripted):
    """As HiSparse's host group has, which is larger than the device's and starts at the same id."""
    from vllm.v1.core.block_pool import BlockPool

    engine = scripted(num_groups=2)
    device, host = engine.scheduler.kv_cache_manager.coordinator.single_type_managers
    host.block_pool = BlockPool(64, enable_caching=True, hash_block_size=BLOCK)
    host.block_pool.get_new_blocks(40)
    engine.add("faulty", range(BLOCK + 1)), engine.add("healthy", range(1, BLOCK + 2))
    engine.step()

    def first_blocks(name):
        return [group.req_to_blocks[name][0] for group in (device, host)]

    faulty, healthy = first_blocks("faulty"), first_blocks("healthy")
    assert all(block.block_hash for block in faulty)
    engine.step(faulty=Verdict.DEAD)
    assert not any(block.block_hash for block in faulty)
    assert all(block.block_hash for block in healthy)
