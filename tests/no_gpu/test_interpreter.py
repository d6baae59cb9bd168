"""vLLM's kernels that Triton's own interpreter cannot run."""

import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from vllm_safe_sampler import settings

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not settings.no_gpu(), reason="a GPU compiles the kernels"),
]


@pytest.fixture(autouse=True)
def platform():
    from vllm.platforms import current_platform

    return current_platform  # Resolving it adapts the interpreter.


def test_vllm_counts_nans():
    from vllm.v1.worker.gpu.metrics.logits import get_num_nans

    logits = torch.tensor([[0, torch.inf, 1], [torch.nan, 2, torch.nan]])
    assert get_num_nans(logits).tolist() == [0, 2]


def test_log1p_keeps_the_tail_that_gumbel_noise_needs():
    @triton.jit
    def log1p_in_place(pointer):
        slots = pointer + tl.arange(0, 4)
        tl.store(slots, libdevice.log1p(tl.load(slots)))

    values = torch.tensor([-1e-10, -0.5, 0, 3])
    expected = values.log1p()
    log1p_in_place[(1,)](values)
    torch.testing.assert_close(values, expected, atol=0, rtol=1e-6)
