"""Under scripts/gpu-check, engines really run as it says. Else its tests would prove less."""

from unittest import mock

import pytest
import torch

from scripts.harness.engine_options import UNDER_GPU_CHECK
from scripts.harness.offline import engine, fault, generate
from tests.support.replies import RETRIED
from vllm_safe_sampler import settings
from vllm_safe_sampler.sampling import reference

pytestmark = [
    pytest.mark.engine,
    pytest.mark.skipif(not UNDER_GPU_CHECK, reason="only scripts/gpu-check sets these conditions"),
]
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(scope="module")
def llm(tiny_llama):
    with engine(tiny_llama.path) as llm:
        yield llm


@pytest.fixture
def runner(llm):
    return llm.collective_rpc(lambda wrapper: wrapper.worker.model_runner)[0]


def test_scheduling_is_async_and_no_kernel_has_failed_its_self_check(runner):
    assert runner.scheduler_config.async_scheduling
    assert runner.sampler.kernels is not reference
    fuses = settings.fused_on_gpu() or runner.device.type == "cpu"
    assert type(runner.sampler).__name__ == ("FusedSampler" if fuses else "SafeSampler")


@needs_gpu
def test_a_fault_strikes_inside_a_replayed_graph(llm, runner):
    graphs = runner.cudagraph_manager
    with (
        mock.patch.object(graphs, "run_fullgraph", wraps=graphs.run_fullgraph) as replay,
        fault(llm, "attention", steps=[2]),
    ):
        (output,) = generate(llm, "hello")
    assert output.safe_sampler == RETRIED
    assert replay.call_count >= 4  # Steps 1 and 2, and at least two after the retry.


@needs_gpu
def test_a_step_that_waits_for_the_gpu_fails(llm, runner):
    """Last, since it leaves the engine in the middle of a step."""
    with (
        mock.patch.object(runner.sampler, "judge", lambda logits: logits.sum().item()),
        pytest.raises(RuntimeError, match="sync detected"),
    ):
        generate(llm, "hello", logit_bias={5: 1})
