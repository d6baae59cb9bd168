"""The offline `LLM`."""

import math

import numpy as np
import pytest
import torch

import vllm_safe_sampler
from scripts.harness.offline import engine, fault, generate
from scripts.harness.tiny import EOS, POISON, TinyLlama
from tests.support.releases import is_since, since
from tests.support.replies import RETRIED

pytestmark = pytest.mark.engine


@pytest.fixture(scope="module")
def llm(tiny_llama):
    with engine(tiny_llama.path, max_num_batched_tokens=16) as llm:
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
        "retries": {"healed": 0, "inherited": 0, "repaired": 0, "failed": 1, "observed": 0},
        "errors": {
            "invalid_logits": 1,
            "no_allowed_token": 1,
            "invalid_parameters": 0,
            "invalid_output": 0,
        },
        "repairs": 0,
        "audits": {"match": 0, "mismatch": 0, "skipped": 0},
        "weight_findings": [
            "rank 0, the model: model.embed_tokens.weight: "
            f"64 NaN in token id {tiny_llama.poison_id}"
        ],
    }


def test_tokens_before_a_fault_are_returned(llm, tiny_llama):
    (output,) = generate(llm, "hi", allowed_token_ids=[tiny_llama.poison_id], logprobs=0)
    assert (output.token_ids, len(output.logprobs)) == ([tiny_llama.poison_id], 1)
    assert "output position 1" in output.stop_reason


@pytest.mark.parametrize(
    ("params", "where"),
    [
        ({}, "output position 0"),
        ({"temperature": 1, "logit_bias": {9: 5}}, "output position 0"),
        ({"prompt_logprobs": 0}, "prompt position 1"),
    ],
    ids=["fused", "a bias would hide it", "prompt logprobs"],
)
def test_a_zeroed_head_gives_an_error_and_no_token(llm, tiny_llama, params, where):
    with fault(llm, "head", rows="all", value=0):
        (output,) = generate(llm, "hello", **params)
    assert (output.finish_reason, output.token_ids) == ("error", [])
    assert output.stop_reason.startswith("invalid_logits: ")
    assert where in output.stop_reason
    assert generate(llm, "hello", 2)[0].token_ids == tiny_llama.greedy("hello", 2)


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


@since("0.31", "prompt_logprob_token_ids")
def test_scores_of_chosen_prompt_tokens_are_guarded(llm, tiny_llama):
    from vllm import SamplingParams

    prompt = "longer than one prefill chunk"
    ids = np.full((len(prompt) - 1, 1), 9) if is_since("0.32") else [9]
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


@pytest.mark.parametrize("depth", [0, 1])
def test_a_healed_faults_log_line_names_its_layer_position_and_rank(llm, log, depth):
    with fault(llm, "attention", steps=[3], depth=depth):
        generate(llm, "hello")
    (line,) = log
    assert "dead row at output position 3, retrying" in line
    layer = line.partition("first not finite in ")[2].split()[0]
    assert str(depth) in layer.split(".")
    device = "cuda:0" if torch.cuda.is_available() else "cpu"
    assert f"at output position 2, on rank 0 ({device} on " in line


def test_a_bad_token_is_found_in_a_long_prompt_whose_text_is_not_logged(llm, log):
    generate(llm, "a secret " * 5 + POISON + "and more")
    assert "at prompt position 45, on rank 0" in log[-1]
    assert "secret" not in "".join(log)


def test_a_fault_in_the_head_came_after_the_kv_cache(llm, log):
    with fault(llm, "logit", token=5, step=1, value="inf"):
        generate(llm, "hello")
    assert "all of its KV cache is finite, so the fault came later" in log[-1]
