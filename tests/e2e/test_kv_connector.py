"""A real KV connector: vLLM's example, which keeps each prompt's KV in files."""

import pytest

import vllm_safe_sampler
from scripts.harness.offline import engine, fault, generate
from tests.support.replies import RETRIED

pytestmark = pytest.mark.engine


def test_a_bad_copy_in_a_connector_costs_a_retry_and_pages_nobody(tiny_llama, tmp_path):
    from vllm.config import KVTransferConfig

    connector = KVTransferConfig(
        kv_connector="ExampleConnector",
        kv_role="kv_both",
        kv_connector_extra_config={"shared_storage_path": str(tmp_path)},
    )
    good, bad = "A prompt that is stored without a fault", "A prompt that is stored with one"
    with engine(tiny_llama.path, kv_transfer_config=connector, enable_prefix_caching=False) as llm:
        generate(llm, good)
        (loaded,) = llm.generate(good, use_tqdm=False)
        assert (loaded.num_cached_tokens, loaded.outputs[0].safe_sampler) == (32, None)

        with fault(llm, "attention", steps=[0]):
            outputs = generate(llm, bad)
        outputs += generate(llm, bad)
        retries = vllm_safe_sampler.stats(llm)["retries"]
    for output in outputs:
        assert (output.token_ids, output.safe_sampler) == (tiny_llama.greedy(bad, 6), RETRIED)
    assert (retries["healed"], retries["inherited"]) == (1, 1)
