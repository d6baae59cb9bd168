"""Engines on the GPU's path: our Triton guard with vLLM's own sampling, and our fused kernel.

Without a GPU the kernels run under Triton's interpreter. Other engine tests use numba's.
"""

import contextlib
import os
from unittest import mock

import pytest
import torch

from scripts.harness.offline import engine, fault, generate
from scripts.harness.tiny import EOS, POISON
from tests.support.gpu_path import HAS_GPU, gpu_path, launches
from tests.support.releases import is_since, needs_processors, since
from tests.support.replies import RETRIED
from vllm_safe_sampler import settings
from vllm_safe_sampler.sampling import gpu, reference
from vllm_safe_sampler.worker import setup

pytestmark = pytest.mark.engine
needs_fusion = since("0.31", "the noise of our fused kernel")

GUARD, RECHECK, STOCK = "_guard_kernel", "_recheck_kernel", "_gumbel_sample_kernel"
FUSED = {"summarize_kernel", "_choose_kernel"}
FILTERS = [
    {"temperature": 0},
    {"temperature": 0.7, "top_k": 20, "top_p": 0.9},
    {"temperature": 1.5, "min_p": 0.05},
]
PROCESSORS = [
    {"temperature": 0.8, "top_p": 0.8, "frequency_penalty": 1.0},
    {"temperature": 0.9, "allowed_token_ids": list(range(100, 200)), "top_k": 7},
]


@contextlib.contextmanager
def gpu_engine(model, fuses=False, **options):
    with (
        gpu_path(),
        mock.patch.dict(os.environ, {settings.FUSED_GPU: str(int(fuses))}),
        engine(model.path, dtype="float32", **options) as llm,
    ):
        yield llm


def sampling_kernels(launched):
    return {GUARD, RECHECK, STOCK, *FUSED}.intersection(launched)


def seeded_batch(llm, requests):
    from vllm import SamplingParams

    params = [
        SamplingParams(max_tokens=2, seed=seed, logprobs=1, **request)
        for seed, request in enumerate(requests)
    ]
    outputs = llm.generate(["hello"] * len(params), params, use_tqdm=False)
    return [output.outputs[0] for output in outputs]


def healthy_answers(llm):
    """One request that needs a processor changes the whole batch's path."""
    return seeded_batch(llm, FILTERS) + seeded_batch(llm, [FILTERS[1], *PROCESSORS])


@pytest.fixture(scope="module")
def stock_answers(tiny_llama):
    with engine(tiny_llama.path, policy="off", dtype="float32") as llm:
        return healthy_answers(llm)


@pytest.fixture(scope="class", params=["guard", pytest.param("fused", marks=needs_fusion)])
def path(request):
    return request.param


@pytest.fixture(scope="class")
def llm(path, tiny_llama, stock_answers):
    options = {"logits_processors": ["set_logits:SetLogits"]} if is_since("0.31") else {}
    with gpu_engine(tiny_llama, path == "fused", **options) as llm:
        yield llm


@pytest.fixture
def launched(path, llm):
    """Fails a test whose tokens did not come from this path's Triton kernels."""
    with launches() as launched:
        yield launched
    ran = sampling_kernels(launched) - {RECHECK}
    if path == "fused":  # The guard also runs for masked rows and a prompt's.
        assert ran - {GUARD} == FUSED
    else:
        assert ran == {GUARD, STOCK}


class TestContract:
    """A class, so that its engine has stopped before the tests below start theirs."""

    def test_a_plain_step_takes_no_other_launch(self, llm, path, launched):
        generate(llm, "hello", 1)
        assert sampling_kernels(launched) == (FUSED if path == "fused" else {GUARD, STOCK})

    def test_healthy_requests_get_stocks_tokens_and_logprobs(self, llm, stock_answers, launched):
        for ours, stock in zip(healthy_answers(llm), stock_answers, strict=True):
            assert (ours.token_ids, ours.safe_sampler) == (stock.token_ids, None)
            assert ours.cumulative_logprob == pytest.approx(stock.cumulative_logprob, abs=1e-4)

    def test_a_one_off_fault_heals(self, llm, tiny_llama, launched):
        with fault(llm, "logit", token=5, step=1, value="inf"):
            (output,) = generate(llm, "hello", 3)
        assert (output.token_ids, output.safe_sampler) == (tiny_llama.greedy("hello", 3), RETRIED)

    def test_a_lasting_fault_ends_only_its_request(self, llm, tiny_llama, launched):
        good, dead = generate(llm, ["hello", POISON], 2)
        assert (good.token_ids, good.safe_sampler) == (tiny_llama.greedy("hello", 2), None)
        assert (dead.finish_reason, dead.token_ids) == ("error", [])
        assert dead.stop_reason.startswith("invalid_logits: ")

    def test_lasting_damage_is_repaired_in_tokens_and_logprobs(self, llm, tiny_llama, launched):
        damaged = tiny_llama.greedy("hello", 1)
        with fault(llm, "head", rows=damaged):
            (output,) = generate(llm, "hello", 1, logprobs=0)
        best = tiny_llama.logprobs(tiny_llama.encode("hello"), damaged)[-1].max(dim=0)
        assert output.token_ids == [int(best.indices)]
        assert output.cumulative_logprob == pytest.approx(float(best.values), abs=1e-2)
        assert output.safe_sampler == {"repaired_steps": 1, "retries": 1}

    @pytest.mark.parametrize("params", [{}, {"logit_bias": {9: 5}}], ids=["plain", "biased"])
    def test_a_flat_row_is_dead(self, llm, params, launched):
        with fault(llm, "head", rows="all", value=0):
            (output,) = generate(llm, "hello", 1, **params)
        assert output.token_ids == []
        assert output.stop_reason.startswith("invalid_logits: ")

    def test_constraints_that_ban_every_token_are_named(self, llm, launched):
        (output,) = generate(llm, "hello", 1, allowed_token_ids=[EOS], min_tokens=1)
        assert output.stop_reason.startswith("no_allowed_token: ")
        assert RECHECK in launched

    def test_a_grammar_holds_and_hides_no_fault(self, llm, launched):
        from vllm.sampling_params import StructuredOutputsParams

        digits = {"structured_outputs": StructuredOutputsParams(regex="[0-9]+")}
        assert generate(llm, "hello", 1, **digits)[0].text.isdigit()
        with fault(llm, "head", rows=list(range(1000, 1100))):  # Letters, which it bans.
            assert generate(llm, "hello", 1, **digits)[0].stop_reason.startswith("invalid_logits")

    @needs_processors
    def test_a_forced_token_wins(self, llm, launched):
        forcing = {"extra_args": {"fill": "inf", "start": 7, "stop": 8}}
        for output in seeded_batch(llm, [request | forcing for request in FILTERS]):
            assert (output.token_ids, output.safe_sampler) == ([7, 7], None)

    def test_tokens_with_a_huge_bias_share_the_draws(self, llm, launched):
        outputs = seeded_batch(llm, 3 * [{"logit_bias": {7: 1e12, 8: 1e12}}])
        assert {token for output in outputs for token in output.token_ids} == {7, 8}

    def test_a_fault_in_prompt_logprobs_heals(self, llm, tiny_llama, launched):
        from vllm import SamplingParams

        params, prompt = SamplingParams(temperature=0, max_tokens=1, prompt_logprobs=0), "four"
        with fault(llm, "logit", token=3, step=1):  # The call after the sampled row's.
            (output,) = llm.generate(prompt, params, use_tqdm=False)
        ids = tiny_llama.encode(prompt)
        actual = [output.prompt_logprobs[place][ids[place]].logprob for place in (1, 2, 3)]
        expected = tiny_llama.logprobs(ids)[range(3), ids[1:]].tolist()
        assert actual == pytest.approx(expected, abs=1e-2)
        assert output.outputs[0].safe_sampler == RETRIED


def test_steps_with_drafts_are_guarded(tiny_llama, drafter):
    drafts = {**drafter, "num_speculative_tokens": 2}
    with gpu_engine(tiny_llama, speculative_config=drafts) as llm, launches() as launched:
        with fault(llm, "logit", token=5, step=1, value="inf"):
            (healed,) = generate(llm, "hello", 4, allowed_token_ids=tiny_llama.greedy("hello", 4))
        (dead,) = generate(llm, "hi", allowed_token_ids=[tiny_llama.poison_id])
    assert (healed.token_ids, healed.safe_sampler) == (tiny_llama.greedy("hello", 4), RETRIED)
    assert dead.stop_reason.startswith("invalid_logits: ")
    assert {GUARD, RECHECK} <= set(launched)


def test_plain_torch_guards_in_place_of_a_wrong_kernel(tiny_llama, monkeypatch):
    lines = []
    monkeypatch.setattr(setup.logger, "warning", lambda text, *args: lines.append(text % args))
    monkeypatch.setattr(gpu, "guard", lambda logits, flat_is_dead: reference.guard(logits))
    with gpu_engine(tiny_llama, fuses=True) as llm, launches() as launched:
        good, dead = generate(llm, ["hello", POISON], 2)
        (empty,) = generate(llm, "hello", 1, allowed_token_ids=[EOS], min_tokens=1)
        with fault(llm, "head", rows="all", value=0):  # What the wrong kernel lets through.
            (flat,) = generate(llm, "hello", 1)
    assert good.token_ids == tiny_llama.greedy("hello", 2)
    causes = [output.stop_reason.partition(":")[0] for output in (dead, empty, flat)]
    assert causes == ["invalid_logits", "no_allowed_token", "invalid_logits"]
    assert sampling_kernels(launched) == {STOCK}
    assert any("the guard kernel is wrong here" in line for line in lines)


@needs_fusion
def test_no_rank_fuses_if_the_kernel_is_wrong_on_one(tiny_llama, monkeypatch):
    from vllm_safe_sampler.engine import startup

    # Workers get the planted kernel by a fork, which a process that has used CUDA cannot make.
    num_ranks, right = 1 if HAS_GPU else 2, gpu.fused_sample

    def wrong_on_the_last_rank(logits, params, *rest, **options):
        if torch.distributed.get_rank() == num_ranks - 1:
            params = params._replace(top_p=None)
        return right(logits, params, *rest, **options)

    def describe(wrapper):
        sampler = wrapper.worker.model_runner.sampler
        return type(sampler).__name__, sampler.kernels.__name__

    decide = mock.Mock(wraps=startup._fuse_if_all_can)
    monkeypatch.setattr(startup, "_fuse_if_all_can", decide)
    monkeypatch.setattr(gpu, "fused_sample", wrong_on_the_last_rank)
    monkeypatch.setenv("VLLM_WORKER_MULTIPROC_METHOD", "fork")
    monkeypatch.setenv("TORCH_COMPILE_DISABLE", "1")  # Or each worker compiles its embedding mask.
    with gpu_engine(tiny_llama, fuses=True, tensor_parallel_size=num_ranks) as llm:
        ranks = llm.collective_rpc(describe)
        good, dead = generate(llm, ["hello", POISON], 2)
    assert [rank.can_fuse for rank in decide.call_args.args[1]] == [True, False][-num_ranks:]
    assert ranks == [("SafeSampler", gpu.__name__)] * num_ranks
    assert (good.token_ids, dead.finish_reason) == (tiny_llama.greedy("hello", 2), "error")
