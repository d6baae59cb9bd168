"""Audits with speculation, images, Mamba state, a KV connector and policy `observe`."""

import pytest
from PIL import Image

from scripts.harness.offline import engine, generate
from tests.audits.inside import TEXT, counted, runner, zero_the_cache
from tests.e2e.test_hybrid import TinyHybrid
from tests.e2e.test_multimodal import save_tiny_llava

pytestmark = [pytest.mark.engine, pytest.mark.usefixtures("every_request")]


def assert_catches_a_wrong_prefix(llm, prompt, **params):
    with counted(llm, match=1):
        (clean,) = generate(llm, prompt, **params)
    zero_the_cache(llm)
    with counted(llm, mismatch=1):
        generate(llm, prompt, **params)
    with counted(llm, match=1):
        assert generate(llm, prompt, **params)[0].token_ids == clean.token_ids


def test_speculation_with_processed_logprobs(tiny_llama, drafter, log):
    options = {"speculative_config": {**drafter, "num_speculative_tokens": 2}}
    with engine(tiny_llama.path, logprobs_mode="processed_logprobs", **options) as llm:
        with counted(llm, match=3):
            generate(llm, ["a", "hello", TEXT[::-1]], 7, temperature=0.5, top_k=3, logprobs=0)
        assert_catches_a_wrong_prefix(llm, TEXT + TEXT[:8])
    assert "it had speculative drafts" in log[-1]


def test_images(tiny_llama, tmp_path):
    save_tiny_llava(tmp_path, tiny_llama)

    def prompt(colour):
        image = Image.new("RGB", (16, 16), colour)
        return {"prompt": f"zz {TEXT}", "multi_modal_data": {"image": image}}

    with engine(str(tmp_path), load_format="dummy") as llm:
        for weight in runner(llm).get_model().parameters():  # Dummy ones ignore their input.
            weight.data.normal_(0 if weight.dim() > 1 else 1, 0.2)
        assert_catches_a_wrong_prefix(llm, prompt("red"))
        with counted(llm, match=1):
            llm.llm_engine.engine_core.engine_core.reset_encoder_cache()
            generate(llm, prompt("blue"), logit_bias={llm.get_tokenizer().image_token_id: 100})


def test_mamba_state(tmp_path):
    with engine(TinyHybrid(tmp_path).path, enable_prefix_caching=True, max_num_seqs=4) as llm:
        assert_catches_a_wrong_prefix(llm, TEXT[:20], max_tokens=5)


def test_a_replay_does_not_trust_a_connectors_copy(tiny_llama, tmp_path, log):
    from safetensors.torch import load_file, save_file
    from vllm.config import KVTransferConfig

    connector = KVTransferConfig(
        kv_connector="ExampleConnector",
        kv_role="kv_both",
        kv_connector_extra_config={"shared_storage_path": str(tmp_path)},
    )
    with engine(tiny_llama.path, kv_transfer_config=connector, enable_prefix_caching=False) as llm:
        with counted(llm, match=1):
            generate(llm, TEXT)
        for file in tmp_path.rglob("*.safetensors"):
            save_file({name: -kv for name, kv in load_file(file).items()}, file)
        with counted(llm, mismatch=1):
            generate(llm, TEXT)
    assert "32 of its prompt tokens came from a cache" in log[-1]


def test_observe_counts_a_mismatch_and_evicts_nothing(tiny_llama):
    with engine(tiny_llama.path, policy="observe") as llm:
        with counted(llm, match=1):
            generate(llm, TEXT)
        zero_the_cache(llm)
        for _ in range(2):
            with counted(llm, mismatch=1):
                generate(llm, TEXT)
