"""`audit(llm, outputs)`, with background audits off."""

import copy
import pickle

import pytest

from scripts.harness.offline import engine
from tests.audits.inside import TEXT, core, runner, zero_the_cache
from vllm_safe_sampler import audit, stats

pytestmark = pytest.mark.engine
MODES = ["raw_logprobs", "raw_logits", "processed_logprobs", "processed_logits"]


@pytest.fixture(scope="module")
def running(tiny_llama):
    with engine(tiny_llama.path, async_scheduling=True, max_num_batched_tokens=64) as llm:
        llm.classes_at_first = type(core(llm)), type(core(llm).scheduler), type(runner(llm))
        yield llm


@pytest.fixture
def llm(running):
    assert running.reset_prefix_cache()
    return running


def rollouts(llm, prompts, **params):
    from vllm import SamplingParams

    params = {"max_tokens": 8, "logprobs": 0, "seed": 0, **params}
    return llm.generate(prompts, SamplingParams(**params), use_tqdm=False)


def outcomes(llm, outputs):
    return [it.reason or it.outcome for audits in audit(llm, outputs) for it in audits]


def test_an_engine_runs_no_audit_code_until_it_is_asked(llm):
    bases = {base.__module__ for kind in llm.classes_at_first for base in kind.__mro__}
    assert "vllm_safe_sampler.worker.runner" in bases
    assert not any("audits" in module for module in bases)


def test_only_the_corrupt_rollouts_mismatch_and_their_prefix_is_evicted(llm, tiny_llama):
    salted = {"prompt": TEXT, "cache_salt": "tenant"}
    rollouts(llm, salted)
    zero_the_cache(llm)
    outputs = rollouts(llm, [TEXT[::-1], salted], n=2, logprobs=3)
    before = stats(llm)["audits"]

    clean, corrupt = audit(llm, pickle.loads(pickle.dumps(outputs)))
    assert [(it.outcome, it.position) for it in clean] == [("match", None)] * 2
    assert [(it.outcome, it.position) for it in corrupt] == [("mismatch", 0)] * 2
    assert clean[0].gap < 1e-4
    completion, prompt = outputs[1].outputs[0], tiny_llama.encode(TEXT)
    right = tiny_llama.logprobs(prompt + completion.token_ids)[len(prompt) - 1 :]
    gaps = [
        abs(it.logprob - right[position, token].item())
        for position, scores in enumerate(completion.logprobs)
        for token, it in list(scores.items())[: min(map(len, completion.logprobs))]
    ]
    assert corrupt[0].gap == pytest.approx(sum(gaps) / len(gaps), abs=1e-3)
    assert stats(llm)["audits"]["mismatch"] == before["mismatch"] + 2
    assert rollouts(llm, salted, temperature=0)[0].outputs[0].token_ids == tiny_llama.greedy(
        TEXT, 8
    )


@pytest.mark.parametrize("mode", MODES)
def test_every_logprobs_mode_is_compared_or_skipped(llm, mode, monkeypatch):
    from vllm.sampling_params import StructuredOutputsParams

    monkeypatch.setattr(llm.model_config, "logprobs_mode", mode)
    monkeypatch.setattr(runner(llm).sampler, "logprobs_mode", mode)
    grammar = StructuredOutputsParams(regex="[xy]{9}")
    # Whether it can be compared, and the parameters.
    cases = [
        (True, {"temperature": 0}),
        (True, {"temperature": 0.3, "logprobs": 2, "flat_logprobs": True}),
        (mode != "processed_logprobs", {"top_k": 2, "logprobs": 4}),
        (mode.startswith("raw"), {"repetition_penalty": 2}),
        (mode.endswith("logits"), {"structured_outputs": grammar}),
    ]
    outputs = [rollouts(llm, TEXT, max_tokens=3, **params)[0] for _, params in cases]
    assert outcomes(llm, outputs) == ["match" if can else "unsupported" for can, _ in cases]
    zero_the_cache(llm)
    assert outcomes(llm, rollouts(llm, TEXT, temperature=0.7, max_tokens=6)) == ["mismatch"]


def test_outputs_from_before_a_weight_update_are_skipped(llm, tiny_llama):
    old = rollouts(llm, TEXT, max_tokens=2)
    llm.collective_rpc("push_weights", args=(tiny_llama.path,))
    assert outcomes(llm, old + rollouts(llm, TEXT, max_tokens=2)) == ["weights", "match"]


def test_bad_input_is_refused_by_name_and_the_engine_lives(llm):
    good = rollouts(llm, TEXT, max_tokens=2)
    with pytest.raises(ValueError, match="set `logprobs`"):
        audit(llm, rollouts(llm, TEXT, max_tokens=2, logprobs=None))
    with pytest.raises(TypeError, match="not CompletionOutput"):
        audit(llm, good[0].outputs)
    for prompt in [10**6], [-1], [], [1] * 1000:
        foreign = copy.deepcopy(good)
        foreign[0].prompt_token_ids = prompt
        with pytest.raises(ValueError, match="cannot have written"):
            audit(llm, foreign)
    assert (audit(llm, []), outcomes(llm, good)) == ([], ["match"])

    llm.sleep(0)
    with pytest.raises(RuntimeError, match="asleep"):
        audit(llm, good)
    llm.wake_up()
