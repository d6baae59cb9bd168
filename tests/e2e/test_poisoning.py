"""NaN in the KV cache, with the real Triton attention kernel."""

import pytest

from scripts.harness.offline import engine, fault, generate
from scripts.harness.soak import soak

pytestmark = pytest.mark.engine


def test_random_faults_under_mixed_traffic_change_no_reply(tiny_llama):
    counts = soak(tiny_llama, "repair", 16, 6, 6, "--attention-backend=TRITON_ATTN")
    assert counts["hit"] >= 2 and counts["preemptions"] > 0, counts
    assert counts["wrong replies"] == 0, counts
    # Faults this frequent can strike a retry itself, which then ends with an error.
    assert counts["errors"] <= counts["hit again in a prefill"], counts
    assert (counts["engine alive"], counts["cache in use"], counts["histories left"]) == (1, 0, 0)


@pytest.mark.parametrize(
    ("policy", "backend"), [("off", None), ("repair", None), ("repair", "TRITON_ATTN")]
)
def test_stale_nan_is_gone_before_a_block_is_used_again(tiny_llama, policy, backend):
    def nans_by_block(wrapper):
        cache = wrapper.worker.model_runner.kv_caches[-1]
        return [bool(cache[block].isnan().any()) for block in (1, 2)]

    with engine(tiny_llama.path, policy, attention_backend=backend) as llm:
        with fault(llm, "stale_kv"):
            (output,) = generate(llm, "hello", 3)
        # Only block 1 was allocated, and no other may be touched.
        assert llm.collective_rpc(nans_by_block) == [[policy == "off", True]]
    if policy != "off":
        assert (output.token_ids, output.safe_sampler) == (tiny_llama.greedy("hello", 3), None)
