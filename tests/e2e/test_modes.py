"""Policies, dtypes and engine modes, each on an offline `LLM` of its own."""

import dataclasses
import math
import pickle

import pytest
import torch

import vllm_safe_sampler
from scripts.harness.offline import engine, fault, generate
from scripts.harness.tiny import POISON, TinyLlama
from tests.support.releases import is_since, since
from tests.support.replies import RETRIED

pytestmark = pytest.mark.engine

SAMPLING = [
    {},
    {"temperature": 1.0, "seed": 1},
    {"temperature": 0.7, "top_k": 20, "top_p": 0.9, "seed": 2},
    {"temperature": 1.5, "min_p": 0.05, "seed": 3},
    {"temperature": 0.8, "top_p": 0.8, "min_p": 0.01, "seed": 4, "frequency_penalty": 1.0},
    {"temperature": 0.9, "seed": 5, "allowed_token_ids": list(range(100, 200)), "top_k": 7},
    {"logit_bias": {5: 4.0, 6: -math.inf}},
]


def mixed_batch(llm, **common):
    from vllm import SamplingParams
    from vllm.sampling_params import StructuredOutputsParams

    grammar = {
        "temperature": 1.0,
        "seed": 6,
        "structured_outputs": StructuredOutputsParams(regex="[a-z]+"),
    }
    answers = []
    # One request that needs a processor changes the whole batch's path.
    for batch in SAMPLING[:4], [*SAMPLING[:4], grammar], SAMPLING:
        params = [
            SamplingParams(**{"temperature": 0, "max_tokens": 3, **it, **common}) for it in batch
        ]
        outputs = llm.generate(["hello"] * len(params), params, use_tqdm=False)
        answers += [output.outputs[0] for output in outputs]
    return answers


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"logprobs_mode": "processed_logprobs", "async_scheduling": False},
        pytest.param(
            {"watermark_config": {"algorithm": "gumbel", "key": 42}},
            marks=since("0.30", "watermarking"),
        ),
    ],
    ids=["default", "processed-logprobs", "watermark"],
)
def test_healthy_requests_get_stock_tokens_and_faulty_ones_do_not(tiny_llama, options):
    with engine(tiny_llama.path, policy="off", **options) as llm:
        stock = mixed_batch(llm, logprobs=1)
        (unnoticed,) = generate(llm, POISON, temperature=1.0)
    with engine(tiny_llama.path, **options) as llm:
        ours = mixed_batch(llm, logprobs=1)
        (dead,) = generate(llm, POISON, temperature=1.0)
    assert [it.token_ids for it in ours] == [it.token_ids for it in stock]
    expected = pytest.approx([it.cumulative_logprob for it in stock], abs=1e-4)
    assert [it.cumulative_logprob for it in ours] == expected
    assert not any(it.safe_sampler for it in ours)
    assert (unnoticed.finish_reason, dead.finish_reason) != ("error", "error")
    assert dead.stop_reason.startswith("invalid_logits")


def test_strict_repairs_nothing_and_raises_after_the_batch(tiny_llama):
    with engine(tiny_llama.path, policy=" Strict\n") as llm:
        with pytest.raises(vllm_safe_sampler.FailedRequestsError, match="1 of 3") as caught:
            generate(llm, ["hello", POISON, "x"])
        error = pickle.loads(pickle.dumps(caught.value))  # As when it leaves a Ray actor.
        assert error.failed_indices == [1]
        assert error.outputs[2].outputs[0].token_ids == tiny_llama.greedy("x", 6)
        with fault(llm, "logit", step=1, token=3):
            assert generate(llm, "hello")[0].safe_sampler == RETRIED
        with fault(llm, "head", rows=[3]), pytest.raises(RuntimeError, match="a few NaN logits"):
            generate(llm, "hello")


def test_float16_overflow_suggests_bfloat16(tmp_path):
    model = TinyLlama(tmp_path)
    model.model.model.layers[0].mlp.down_proj.weight *= 50_000
    model.model.save_pretrained(tmp_path)
    with engine(model.path, dtype="float16") as llm:
        assert "try --dtype bfloat16" in generate(llm, "hello")[0].stop_reason
    with engine(model.path, dtype="bfloat16") as llm:
        assert generate(llm, "hello")[0].finish_reason == "length"


@since("0.35", "masked_token_ids")
def test_the_models_own_mask_hides_nothing_and_still_holds(tiny_llama):
    banned = [*tiny_llama.greedy("hello", 1), *range(2000, 2048)]
    with engine(tiny_llama.path, masked_token_ids=banned) as llm:
        assert generate(llm, "hello")[0].token_ids == tiny_llama.greedy("hello", 6, banned)
        with fault(llm, "head", rows=banned):
            assert generate(llm, "hello")[0].finish_reason == "error"


def test_embedding_models_start_as_in_stock(tiny_llama):
    with engine(tiny_llama.path, runner="pooling", convert="embed") as llm:
        (output,) = llm.embed("hello", use_tqdm=False)
    hidden = tiny_llama.model.model(torch.tensor([tiny_llama.encode("hello")]))[0][0, -1]
    assert output.outputs.embedding == pytest.approx((hidden / hidden.norm()).tolist(), abs=1e-4)


@pytest.mark.parametrize("variable", ["VLLM_RAISE_ON_LOGIT_NANS", "VLLM_USE_RUST_FRONTEND"])
def test_modes_that_would_bypass_us_stop_start_up(tiny_llama, monkeypatch, variable):
    monkeypatch.setenv(variable, "1")
    with pytest.raises(RuntimeError, match=f"{variable}.*SAFE_SAMPLER_POLICY=off"):
        engine(tiny_llama.path).__enter__()


def test_a_models_own_sampler_stops_start_up(tiny_llama, monkeypatch):
    with engine(tiny_llama.path, policy="off") as llm:
        runner = llm.collective_rpc(lambda wrapper: wrapper.worker.model_runner)[0]

    class OwnSampler(type(runner.sampler)):
        def __init__(self, stock):
            vars(self).update(vars(stock))

    own = lambda self, sampler: (OwnSampler(sampler), None)  # noqa: E731
    monkeypatch.setattr("vllm.v1.worker.gpu.model_states.interface.ModelState.custom_sampler", own)
    with pytest.raises(RuntimeError, match=r"its own OwnSampler.*SAFE_SAMPLER_POLICY=off"):
        engine(tiny_llama.path).__enter__()


def test_a_rank_with_another_version_stops_start_up(tiny_llama, monkeypatch):
    from vllm_safe_sampler.worker import setup

    monkeypatch.setattr(setup, "protect", lambda *_: setup.RankStatus("0.0.1", True, True))
    with pytest.raises(RuntimeError, match=r"rank 0 has version 0\.0\.1.*SAFE_SAMPLER_POLICY=off"):
        engine(tiny_llama.path).__enter__()


def sampler_class(llm):
    return llm.collective_rpc(lambda wrapper: type(wrapper.worker.model_runner.sampler).__name__)[0]


def test_the_fused_kernel_samples_only_where_it_draws_stocks_numbers(tiny_llama):
    with engine(tiny_llama.path) as llm:
        assert sampler_class(llm) == ("FusedSampler" if is_since("0.31") else "SafeSampler")


def test_a_speedup_that_lost_its_seam_is_dropped_with_a_log_line(tiny_llama, monkeypatch):
    from vllm_safe_sampler.engine import startup

    lines, moved = [], {"fused sampling": ["Sampler.moved"]}
    lost = dataclasses.replace(startup.inspect_vllm(), lost=moved)
    monkeypatch.setattr(startup, "inspect_vllm", lambda option: lost)
    monkeypatch.setattr(startup.logger, "warning", lambda text, *args: lines.append(text % args))
    with engine(tiny_llama.path) as llm:
        assert sampler_class(llm) == "SafeSampler"
        good, dead = generate(llm, ["hello", POISON], 2)
    assert (good.token_ids, dead.finish_reason) == (tiny_llama.greedy("hello", 2), "error")
    assert "without fused sampling, as this vLLM has no Sampler.moved" in lines[0]


@pytest.mark.skipif(is_since("0.34"), reason="vLLM has no V1 model runner from 0.34")
@pytest.mark.parametrize("by_variable", [True, False])
def test_the_v1_runner_is_refused_with_its_cause(tiny_llama, monkeypatch, by_variable):
    options, cause = {}, "VLLM_USE_V2_MODEL_RUNNER=0"
    if by_variable:
        monkeypatch.setenv(*cause.split("="))
    else:
        drafts = {"method": "custom_class", "model": "a.Proposer", "num_speculative_tokens": 1}
        options, cause = {"speculative_config": drafts}, ".*custom_class"
    with pytest.raises(RuntimeError, match=f"V1 model runner because of {cause}"):
        engine(tiny_llama.path, **options).__enter__()
