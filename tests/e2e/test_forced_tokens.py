"""A token that +inf or a huge bias forces wins, with finite logprobs, on every sampling path."""

import functools
import math
import sys
from unittest import mock

import pytest

import vllm_safe_sampler
from scripts.harness.offline import engine, fault, generate
from tests.support.releases import is_since, needs_processors
from vllm_safe_sampler.sampling import kernels, plain_torch

pytestmark = [pytest.mark.engine, needs_processors]

FILTERS = [{}, {"top_k": 5}, {"top_p": 0.9}, {"top_k": 5, "top_p": 0.9, "min_p": 0.1}]
HUGE_BIAS = [{"logit_bias": {7: 1e12, 8: 1e12}}]
if not is_since("0.35"):  # vLLM refuses these two with speculation.
    del FILTERS[-1]["min_p"], HUGE_BIAS[0]


@pytest.fixture(scope="module")
def llm(tiny_llama):
    """A request's first token comes from the sampler, and the rest from the rejection sampler."""
    drafts = {
        "method": "draft_model",
        "model": tiny_llama.path,
        "num_speculative_tokens": 2,
        "draft_sample_method": "probabilistic",
    }
    options = {"logprobs_mode": "processed_logprobs", "logits_processors": ["set_logits:SetLogits"]}
    with engine(tiny_llama.path, speculative_config=drafts, **options) as llm:
        yield llm


def forcing(start, stop):
    return {"extra_args": {"fill": "inf", "start": start, "stop": stop}}


def sample_each(llm, settings, max_tokens):
    from vllm import SamplingParams

    params = [
        SamplingParams(max_tokens=max_tokens, seed=seed, logprobs=0, **options)
        for seed, options in enumerate(settings)
    ]
    outputs = [
        each.outputs[0] for each in llm.generate(["hi"] * len(params), params, use_tqdm=False)
    ]
    assert {(each.finish_reason, each.safe_sampler) for each in outputs} == {("length", None)}
    return outputs


def logprobs_of(output):
    return [
        step[token].logprob for token, step in zip(output.token_ids, output.logprobs, strict=True)
    ]


def test_a_forced_token_wins_with_probability_one(llm):
    settings = [forcing(7, 8) | options for options in [{"temperature": 0}, *FILTERS]]
    for output in sample_each(llm, settings, 3):
        assert (output.token_ids, logprobs_of(output)) == ([7] * 3, [0] * 3)


def test_tokens_forced_alike_share_the_draws(llm):
    forces = [forcing(7, 9), *HUGE_BIAS]
    settings = [force | options for force in forces for options in FILTERS[::3]]
    for output in sample_each(llm, settings, 5):
        assert set(output.token_ids) == {7, 8}
        assert logprobs_of(output) == pytest.approx([math.log(0.5)] * 5)


def test_a_sampler_that_starts_with_a_softmax_finds_the_forced_token(llm):
    from vllm.v1.sample.ops.topk_topp_sampler import flashinfer_sample

    # FlashInfer needs CUDA. Like it, the stand-in gives token 0 for a row of NaN.
    def from_softmax(logits, top_k, top_p):
        return logits.softmax(dim=-1).nan_to_num().argmax(dim=-1)

    (sampler,) = llm.collective_rpc(lambda worker: worker.model_runner.sampler)
    unfused = functools.partial(vllm_safe_sampler.SafeSampler.sample, sampler)
    flashinfer = flashinfer_sample if sampler.use_flashinfer else from_softmax
    with (
        mock.patch.multiple(sampler, use_flashinfer=True, sample=unfused),
        mock.patch("vllm.v1.worker.gpu.sample.sampler.flashinfer_sample", wraps=flashinfer) as used,
    ):
        (output,) = generate(llm, "hi", 1, temperature=1, top_p=0.9, **forcing(7, 8))
    assert used.called
    assert output.token_ids == [7]


def test_the_fused_step_draws_the_same_forced_tokens(llm):
    options = {"temperature": 0.7, "seed": 0, "top_k": 50, **forcing(100, 140)}
    (fused,) = generate(llm, "hi", 1, **options)
    (unfused,) = generate(llm, "hi", 1, logprobs=0, **options)
    assert fused.token_ids == unfused.token_ids
    assert logprobs_of(unfused) == pytest.approx([-math.log(40)])


@pytest.mark.cpu_only("it takes the CPU kernels away")
def test_plain_torch_does_the_same_where_the_cpu_kernels_cannot_load(llm, monkeypatch, request):
    def answers():
        with fault(llm, "head", rows=[300]):
            (forced,) = generate(llm, "hi", 2, temperature=0.7, seed=0, **forcing(100, 140))
        return forced.token_ids, forced.safe_sampler

    expected = answers()
    assert expected[1]["repaired_steps"] == 2
    monkeypatch.setitem(sys.modules, "vllm_safe_sampler.sampling.cpu", None)
    kernels._load.cache_clear()
    request.addfinalizer(kernels._load.cache_clear)
    assert answers() == expected
    assert kernels.backend(True) is plain_torch
