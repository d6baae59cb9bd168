"""The offline `LLM`, and the parameters that it admits."""

import math

import numpy as np
import pytest
import torch

import vllm_safe_sampler
from tests.support.offline import engine, fault, generate
from tests.support.server import RETRIED
from tests.support.tiny import EOS, POISON, VOCAB_SIZE, TinyLlama

pytestmark = pytest.mark.engine


@pytest.fixture(scope="module")
def llm(tiny_llama):
    with engine(tiny_llama.path, max_logprobs=VOCAB_SIZE + 1, max_num_batched_tokens=16) as llm:
        yield llm


def test_failures_are_returned_beside_good_outputs_and_counted(llm, tiny_llama):
    good, dead = generate(llm, ["hello", POISON])
    (empty,) = generate(llm, "hello", allowed_token_ids=[EOS], min_tokens=1)
    assert good.token_ids == tiny_llama.greedy("hello", 6)
    assert (dead.finish_reason, dead.token_ids) == ("error", [])
    assert dead.stop_reason.startswith("invalid_logits: ")
    assert empty.stop_reason.startswith("no_allowed_token: ")
    assert vllm_safe_sampler.stats(llm) == {
        "faults": {"damaged": 0, "dead": 1, "empty": 1},
        "retries": {"healed": 0, "inherited": 0, "repaired": 0, "failed": 1},
        "errors": {"invalid_logits": 1, "no_allowed_token": 1, "invalid_parameters": 0},
        "repairs": 0,
        "weight_findings": [
            "rank 0, the model: model.embed_tokens.weight: "
            f"64 NaN in token id {tiny_llama.poison_id}"
        ],
    }


def test_tokens_before_a_fault_are_returned(llm, tiny_llama):
    (output,) = generate(llm, "hi", allowed_token_ids=[tiny_llama.poison_id], logprobs=0)
    assert (output.token_ids, len(output.logprobs)) == ([tiny_llama.poison_id], 1)
    assert "output position 1" in output.stop_reason


def test_a_mask_on_an_unfinished_prefill_is_no_fault(llm, tiny_llama):
    # Until the prompt ends, `min_tokens` bans the only allowed token.
    (output,) = generate(llm, "x" * 40, allowed_token_ids=[EOS, 9], bad_words=["x"], min_tokens=1)
    assert (output.token_ids[0], output.safe_sampler) == (9, None)


def test_a_request_that_shares_poisoned_blocks_heals_itself(llm, tiny_llama):
    from vllm import SamplingParams

    prefix, inner = "a prefix of two whole blocks, and", llm.llm_engine
    with fault(llm, "attention", steps=[0]):
        inner.add_request("cancelled", prefix * 3, SamplingParams())
        inner.step(), inner.step()
        inner.abort_request(["cancelled"])
    (output,) = generate(llm, prefix)
    assert (output.token_ids, output.safe_sampler) == (tiny_llama.greedy(prefix, 6), RETRIED)
    assert vllm_safe_sampler.stats(llm)["retries"]["inherited"] == 1


def test_scores_of_chosen_prompt_tokens_are_guarded(llm, tiny_llama):
    from vllm import SamplingParams

    prompt = "longer than one prefill chunk"
    ids = np.full((len(prompt) - 1, 1), 9)
    params = SamplingParams(max_tokens=1, prompt_logprob_token_ids=ids)
    with fault(llm, "logit", step=1, token=3):  # The first chunk's prompt rows.
        (output,) = llm.generate(prompt, params, use_tqdm=False)
    expected = tiny_llama.logprobs(tiny_llama.encode(prompt))[:-1, 9:10]
    torch.testing.assert_close(
        torch.as_tensor(output.prompt_token_id_logprobs), expected, atol=1e-3, rtol=0
    )
    assert output.outputs[0].safe_sampler == RETRIED


def test_one_failed_beam_search_leaves_the_others(llm):
    from vllm.sampling_params import BeamSearchParams

    params = BeamSearchParams(beam_width=2, max_tokens=2)
    (alone,) = llm.beam_search([{"prompt": "hi"}], params)
    good, dead = llm.beam_search([{"prompt": "hi"}, {"prompt": POISON}], params)
    assert [it.tokens for it in good.sequences] == [it.tokens for it in alone.sequences]
    with fault(llm, "attention", steps=[0]):
        (healed,) = llm.beam_search([{"prompt": "hi"}], params)
    assert [it.tokens for it in healed.sequences] == [it.tokens for it in alone.sequences]
    assert (healed.safe_sampler, good.safe_sampler) == (RETRIED, None)
    assert dead.sequences[0].finish_reason == "error"
    assert dead.sequences[0].stop_reason.startswith("invalid_logits")


@pytest.mark.parametrize(
    "params",
    [
        {"logit_bias": {5: math.nan}},
        {"logit_bias": {5: math.inf}},
        {"logit_bias": {5: 1e39}},
        {"logit_bias": dict.fromkeys(range(1025), 1.0)},
        {"allowed_token_ids": list(range(1025))},
        {"stop_token_ids": list(range(1, 129)), "min_tokens": 1},
        {"repetition_penalty": 1e-39},
        {"top_p": 1e-50, "temperature": 1.0},
        {"top_k": 2**70, "temperature": 1.0},
        {"seed": 2**63},
        {"seed": 1.5},
        {"max_tokens": 2**31 - 1},
        {"max_tokens": 10.0},
        {"logprobs": VOCAB_SIZE + 1},
        {"prompt_logprobs": VOCAB_SIZE + 1},
    ],
    ids=lambda params: str(params)[:40],
)
def test_dangerous_parameters_are_refused_by_name(llm, params):
    from vllm.exceptions import VLLMValidationError

    with pytest.raises(VLLMValidationError, match=next(iter(params))):
        generate(llm, "hello", **params)
    assert generate(llm, "hello", 1)[0].finish_reason == "length"


@pytest.mark.parametrize(
    ("field", "value", "name"),
    [
        ("temperature", math.nan, "temperature"),
        ("_bad_words_token_ids", [[VOCAB_SIZE]], "bad_words"),
        ("_bad_words_token_ids", [[]], "bad_words"),
        ("_all_stop_token_ids", {-1}, "stop_token_ids"),
    ],
)
def test_fields_set_after_construction_are_checked(llm, field, value, name):
    from vllm import SamplingParams
    from vllm.exceptions import VLLMValidationError

    params = SamplingParams(min_tokens=1)
    setattr(params, field, value)
    with pytest.raises(VLLMValidationError, match=name):
        llm.generate("hello", params, use_tqdm=False)


@pytest.mark.parametrize(
    "params",
    [
        {"allowed_token_ids": list(range(1024))},
        {"stop_token_ids": list(range(128)), "min_tokens": 2},
        {"logit_bias": {72: 1e15}, "repetition_penalty": 1e-15, "temperature": 0.01},
        {"allowed_token_ids": [72, 69], "repetition_penalty": 1e15, "temperature": 0.01},
        {"top_p": 2e-38, "min_p": 1.0, "temperature": 2.0, "seed": -(2**63)},
        {"seed": np.int64(3), "temperature": 1.0},
    ],
    ids=lambda params: str(params)[:40],
)
def test_parameters_at_the_limits_work(llm, params):
    (output,) = generate(llm, "hello", 2, **params)
    assert (output.finish_reason, output.safe_sampler) == ("length", None)


def test_service_is_clean_after_good_weights_return(llm, tiny_llama, tmp_path):
    bad, prompt = TinyLlama(tmp_path), "a prompt that fills a whole block"
    bad.model.model.layers[0].mlp.up_proj.weight[3] = math.inf
    bad.model.save_pretrained(tmp_path)
    llm.collective_rpc("reload_weights", kwargs={"weights_path": bad.path})
    assert "64 infinite in row" in " ".join(vllm_safe_sampler.stats(llm)["weight_findings"])
    assert generate(llm, prompt)[0].finish_reason == "error"
    llm.collective_rpc("reload_weights", kwargs={"weights_path": tiny_llama.path})
    assert len(vllm_safe_sampler.stats(llm)["weight_findings"]) == 1
    (output,) = generate(llm, prompt)
    assert (output.token_ids, output.safe_sampler) == (tiny_llama.greedy(prompt, 6), None)


def test_faults_between_a_deep_sleep_and_the_reload_are_not_held_against_the_engine(
    llm, tiny_llama, monkeypatch
):
    suspected = []
    monkeypatch.setattr(llm.llm_engine.output_processor, "on_invalid_logits", suspected.append)
    llm.collective_rpc("sleep", kwargs={"level": 2})
    llm.collective_rpc("wake_up")
    assert (generate(llm, POISON)[0].finish_reason, suspected) == ("error", [])
    llm.collective_rpc("reload_weights", kwargs={"weights_path": tiny_llama.path})
    assert (generate(llm, POISON)[0].finish_reason, suspected) == ("error", [0])
