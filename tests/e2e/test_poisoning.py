"""NaN in the KV cache, with the real Triton attention kernel."""

import pytest

from tests.support.offline import engine, fault, generate
from tests.support.soak import soak

pytestmark = pytest.mark.engine


def test_random_faults_under_mixed_traffic_change_no_reply(tiny_llama):
    counts = soak(tiny_llama, "repair", 16, 6, 6, "--attention-backend=TRITON_ATTN")
    assert counts["hit"] >= 2 and counts["preemptions"] > 0, counts
    assert counts["wrong replies"] == 0, counts
    # Faults this frequent can strike a retry itself, which then ends with an error.
    assert counts["errors"] <= counts["hit again in a prefill"], counts
    assert (counts["engine alive"], counts["cache in use"], counts["histories left"]) == (1, 0, 0)


def test_stale_nan_is_gone_before_a_block_is_used_again(tiny_llama):
    def nans_in_used_block(llm):
        def count(wrapper):
            return int(wrapper.worker.model_runner.kv_caches[0][1].isnan().sum())

        with fault(llm, "stale_kv"):
            (output,) = generate(llm, "hello", 3)
        return output, llm.collective_rpc(count)[0]

    with engine(tiny_llama.path, policy="off", attention_backend="TRITON_ATTN") as llm:
        assert nans_in_used_block(llm)[1] > 0
    with engine(tiny_llama.path, attention_backend="TRITON_ATTN") as llm:
        output, nans = nans_in_used_block(llm)
    assert (output.token_ids, output.safe_sampler, nans) == (tiny_llama.greedy("hello", 3), None, 0)
