"""Speculative decoding."""

from unittest import mock

import pytest

import vllm_safe_sampler
from scripts.harness.offline import engine, fault, generate
from scripts.harness.tiny import POISON, VOCAB_SIZE
from tests.support.releases import since
from tests.support.replies import RETRIED

pytestmark = pytest.mark.engine
needs_good_drafts = since("0.31", "draft models in its V2 model runner")


@pytest.fixture(scope="module", params=[True, False], ids=["async", "sync"])
def llm(request, tiny_llama, drafter):
    drafts = {
        **drafter,
        "num_speculative_tokens": 3,
        "draft_sample_method": "probabilistic",
    }
    with engine(tiny_llama.path, speculative_config=drafts, async_scheduling=request.param) as llm:
        yield llm


def regex(pattern):
    from vllm.sampling_params import StructuredOutputsParams

    return StructuredOutputsParams(regex=pattern)


@pytest.mark.parametrize("temperature", [0, 1])
@needs_good_drafts
def test_sound_drafts_are_accepted(llm, temperature):
    with mock.patch.object(llm.llm_engine, "step", wraps=llm.llm_engine.step) as step:
        (output,) = generate(llm, "hello", 13, temperature=temperature, ignore_eos=True)
    assert len(output.token_ids) == 13
    assert step.call_count < 10


def test_one_off_fault_heals_beside_a_neighbour(llm, tiny_llama):
    with fault(llm, "attention", steps=[2]):
        outputs = generate(llm, ["hello", "world"], 12, logprobs=0)
    assert [it.token_ids for it in outputs] == [
        tiny_llama.greedy(p, 12) for p in ("hello", "world")
    ]
    assert [len(it.logprobs) for it in outputs] == [12, 12]
    assert sorted(bool(it.safe_sampler) for it in outputs) == [False, True]


@needs_good_drafts
def test_a_request_speculates_again_soon_after_its_fault(llm, tiny_llama):
    with (
        mock.patch.object(llm.llm_engine, "step", wraps=llm.llm_engine.step) as step,
        fault(llm, "attention", steps=[1]),
    ):
        (output,) = generate(llm, "hello", 33)
    assert (output.token_ids, output.safe_sampler) == (tiny_llama.greedy("hello", 33), RETRIED)
    assert step.call_count < 22


def test_repairs_count_only_rows_whose_token_is_used(llm, tiny_llama):
    damaged = tiny_llama.greedy("hello", 3)[2:]  # So the draft is wrong there.
    with fault(llm, "head", rows=damaged):
        (output,) = generate(llm, "hello", 7)
    assert output.token_ids == tiny_llama.greedy("hello", 7, banned=damaged)
    assert output.safe_sampler == {"repaired_steps": 7, "retries": 1}


def test_accepted_drafts_before_an_empty_row_are_kept(llm, tiny_llama):
    tokens = tiny_llama.greedy("hello", 3)
    from vllm import SamplingParams

    params = SamplingParams(temperature=0, allowed_token_ids=tokens)
    # After all three tokens, each allowed token would complete a bad word.
    params._bad_words_token_ids = [[*tokens, token] for token in tokens]
    (output,) = llm.generate("hello", params, use_tqdm=False)[0].outputs
    assert output.token_ids == tokens
    assert output.stop_reason.startswith("no_allowed_token: at output position 3")
    params.max_tokens = 3
    assert llm.generate("hello", params, use_tqdm=False)[0].outputs[0].finish_reason == "length"


@needs_good_drafts
def test_a_stop_string_before_the_fault_in_one_step_is_no_failure(llm, tiny_llama):
    from vllm import SamplingParams

    tokens = tiny_llama.greedy("hello", 3)
    stop = tiny_llama.tokenizer.decode(tokens[-1])
    params = SamplingParams(temperature=0, allowed_token_ids=tokens, stop=[stop])
    params._bad_words_token_ids = [[*tokens, token] for token in tokens]
    before = vllm_safe_sampler.stats(llm)
    (output,) = llm.generate("hello", params, use_tqdm=False)[0].outputs
    after = vllm_safe_sampler.stats(llm)
    assert (output.finish_reason, after["errors"]) == ("stop", before["errors"])
    assert after["faults"]["empty"] == before["faults"]["empty"] + 1


@pytest.mark.parametrize("value", ["nan", 0])
@pytest.mark.cpu_only("the drafter computes its logits inside a CUDA graph")
def test_dead_draft_logits_do_not_change_the_distribution(llm, tiny_llama, value):
    # With top_k=1 the target's distribution is a point, so any disturbance shows.
    with fault(llm, "logit", token=list(range(VOCAB_SIZE)), value=value, draft=True):
        (output,) = generate(llm, "hello", 6, temperature=1.0, top_k=1)
    assert (output.token_ids, output.safe_sampler) == (tiny_llama.greedy("hello", 6), None)


@pytest.mark.cpu_only("the drafter computes its logits inside a CUDA graph")
def test_a_draft_that_poisons_the_target_does_not_fail_the_request(llm, tiny_llama):
    with fault(llm, "logit", token=tiny_llama.poison_id, value=1000, draft=True):
        (output,) = generate(llm, "hello", 10)
    assert output.token_ids == tiny_llama.greedy("hello", 10)
    assert output.safe_sampler["retries"] == 2  # After the second, its drafts pause for long.


def test_grammar_state_survives_a_retry(llm):
    (twin,) = generate(llm, "hello", 8, structured_outputs=regex("[a-f]{6}[0-9]{20}"))
    with fault(llm, "attention", steps=[2]):
        (output,) = generate(llm, "hello", 8, structured_outputs=regex("[a-f]{6}[0-9]{20}"))
    assert (output.token_ids, output.safe_sampler) == (twin.token_ids, RETRIED)


def test_lasting_fault_ends_its_request(llm):
    assert generate(llm, "hi" + POISON)[0].stop_reason.startswith("invalid_logits")
