"""Pooling calls of the offline `LLM`."""

import pytest
import torch

import vllm_safe_sampler
from scripts.harness.offline import engine, fault
from scripts.harness.tiny import POISON
from tests.support.pooling import BAD, GOOD, QUERY
from vllm_safe_sampler import FailedRequestsError

pytestmark = pytest.mark.engine


def failure(call, *args, **kwargs):
    with pytest.raises(FailedRequestsError, match="invalid_output: ") as caught:
        call(*args, use_tqdm=False, **kwargs)
    return caught.value


def assert_close(values, expected):
    torch.testing.assert_close(torch.as_tensor(values), expected, atol=1e-4, rtol=0)


def test_embeddings_heal_or_fail_after_their_batch_has_finished(embedder):
    with engine(embedder.path) as llm:
        error = failure(llm.embed, [GOOD[0], BAD, GOOD[1]])
        assert error.failed_indices == [1]
        for output, text in zip(error.outputs[::2], GOOD, strict=True):
            assert_close(output.outputs.embedding, embedder.embed(text))
        assert failure(llm.encode, [BAD], pooling_task="embed").failed_indices == [0]
        assert failure(llm.score, QUERY, [*GOOD, BAD]).failed_indices == [2]
        assert failure(llm.score, BAD, GOOD).failed_indices == [0, 1]

        with fault(llm, "pooled", steps=[0]):
            (healed,) = llm.embed(QUERY, use_tqdm=False)
        assert_close(healed.outputs.embedding, embedder.embed(QUERY))
        counts = vllm_safe_sampler.stats(llm)
    assert (counts["retries"]["healed"], counts["retries"]["failed"]) == (1, 4)
    assert counts["errors"]["invalid_output"] == 4
    (finding,) = counts["weight_findings"]
    assert "word_embeddings.weight: 1 NaN in token id" in finding


def test_a_cross_encoder_fails_under_strict_too_and_suggests_a_wider_dtype(reranker):
    with engine(reranker.path, "strict", dtype="float16") as llm:
        error = failure(llm.score, QUERY, [BAD, *GOOD])
        assert failure(llm.classify, [*GOOD, BAD]).failed_indices == [2]
    assert error.failed_indices == [0]
    assert "try --dtype" in str(error)
    assert error.outputs[1].outputs.score < error.outputs[2].outputs.score


@pytest.mark.parametrize("policy", ["off", "observe"])
def test_stock_returns_a_vector_of_nan(embedder, policy):
    with engine(embedder.path, policy) as llm:
        (output,) = llm.embed(BAD, use_tqdm=False)
        assert policy == "off" or vllm_safe_sampler.stats(llm)["faults"]["dead"] == 1
    assert torch.tensor(output.outputs.embedding).isnan().all()


def test_a_decoder_with_a_value_for_each_token_heals_past_its_prefix_cache(tiny_llama):
    """As a reward model: chunked prefill, a KV cache, and outputs of different lengths."""
    from vllm.config import PoolerConfig

    prompts = ["a prompt that takes several chunks and fills blocks", "short"]
    options = {"runner": "pooling", "pooler_config": PoolerConfig(task="token_embed")}
    with engine(tiny_llama.path, max_num_batched_tokens=32, **options) as llm:
        with fault(llm, "attention", steps=[0]):
            outputs = llm.encode(prompts, pooling_task="token_embed", use_tqdm=False)
        assert vllm_safe_sampler.stats(llm)["retries"]["healed"] == 1
        error = failure(llm.encode, [*prompts, "hi" + POISON], pooling_task="token_embed")
    assert error.failed_indices == [2]
    for prompt, output in zip(prompts, outputs, strict=True):
        hidden = tiny_llama.model.model(torch.tensor([tiny_llama.encode(prompt)]))[0][0]
        assert_close(output.outputs.data, torch.nn.functional.normalize(hidden, dim=1))
