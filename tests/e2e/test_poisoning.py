"""NaN in the KV cache, with the real Triton attention kernel."""

import random

import pytest

import vllm_safe_sampler
from scripts.harness.offline import engine, fault, generate
from scripts.harness.soak import soak
from scripts.harness.tiny import POISON

pytestmark = pytest.mark.engine


@pytest.mark.cpu_only("on a GPU, requests can end before any is preempted")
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


def test_poisonous_prompts_cannot_page_through_neighbours_that_were_preempted(tiny_llama):
    # The poison comes after the shared block, and attention spreads its NaN back into it.
    rng = random.Random(6)
    endings = [rng.choice([POISON, "a", "b"]) * rng.randrange(1, 12) for _ in range(20)]
    prompts = [f"A shared first block {ending}" for ending in endings]
    with engine(tiny_llama.path, num_gpu_blocks_override=7, max_model_len=64) as llm:
        outputs = generate(llm, prompts, 8)
        retries = vllm_safe_sampler.stats(llm)["retries"]
    for prompt, output in zip(prompts, outputs, strict=True):
        assert output.token_ids == ([] if POISON in prompt else tiny_llama.greedy(prompt, 8))
    assert (retries["healed"], retries["inherited"] > 0) == (0, True)
