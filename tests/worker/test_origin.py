"""The search of one layer's KV cache."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from vllm_safe_sampler.worker import origin

NUM_PAGES, PAGE_SIZE = 12, 4


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
@pytest.mark.parametrize("heads", [(), (2,)], ids=["MLA", "heads"])
@settings(derandomize=True, max_examples=40, deadline=None)
@given(
    order=st.permutations(range(NUM_PAGES)),
    num_left_behind=st.integers(0, 2),
    bad=st.lists(st.integers(0, NUM_PAGES * PAGE_SIZE - 1), max_size=3),
)
def test_the_first_bad_position_among_a_requests_own_pages(
    dtype, heads, order, num_left_behind, bad
):
    cache = torch.ones(NUM_PAGES, *heads, PAGE_SIZE, 3)
    for position in bad:
        cache[order[position // PAGE_SIZE], ..., position % PAGE_SIZE, -1] = torch.nan
    pages = [None] * num_left_behind + order[num_left_behind:8]
    own = [position for position in bad if num_left_behind <= position // PAGE_SIZE < 8]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(origin, "_VALUES_AT_ONCE", 50)
        assert origin.first_bad_position(cache.to(dtype), pages) == min(own, default=None)
