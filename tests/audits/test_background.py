"""Audits of every request, on a real engine with async scheduling, chunked prefills and LoRA."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from scripts.harness.offline import engine, fault, generate
from scripts.harness.tiny import POISON, VOCAB_SIZE
from tests.audits.inside import TEXT, core, counted, counts, runner, settle, zero_the_cache
from tests.support.replies import RETRIED

pytestmark = pytest.mark.engine


@pytest.fixture(scope="module")
def running(tiny_llama, every_request):
    options = {"async_scheduling": True, "max_num_batched_tokens": 32, "enable_prompt_embeds": True}
    with engine(tiny_llama.path, enable_lora=True, max_loras=1, **options) as llm:
        yield llm


@pytest.fixture
def llm(running):
    settle(running)
    assert running.reset_prefix_cache()
    return running


@pytest.fixture
def adapter(tiny_llama, tmp_path):
    from vllm.lora.request import LoRARequest

    def make(name, scale=0.05):
        number = hash((tmp_path, name)) % 10**9 + 1
        return LoRARequest(name, number, tiny_llama.save_lora(tmp_path / name, scale))

    return make


def test_clean_requests_match_whatever_their_parameters_and_get_their_own_tokens(llm, tiny_llama):
    from vllm.sampling_params import StructuredOutputsParams

    odd = [
        {"temperature": 2, "seed": 1, "logprobs": 1},
        {"temperature": 0.1, "top_k": 2, "top_p": 0.5, "repetition_penalty": 2},
        {"logit_bias": {7: 100}, "bad_words": ["a"]},
        {"allowed_token_ids": [5, 6], "prompt_logprobs": 0},
        {"structured_outputs": StructuredOutputsParams(regex="[xy]{9}")},
        {"max_tokens": 1},
    ]
    embeddings = tiny_llama.model.model.embed_tokens.weight[tiny_llama.encode(TEXT)]
    with counted(llm, match=len(odd) + 5):
        for params in odd:
            generate(llm, TEXT, **{"max_tokens": 4, **params})
            settle(llm)
        outputs = generate(llm, [TEXT, "a", {"prompt_embeds": embeddings}], 4)
        settle(llm)
        generate(llm, "a" * 100, 4, n=2, temperature=1)
    expected = [tiny_llama.greedy(prompt, 4) for prompt in (TEXT, "a", TEXT)]
    assert [(it.token_ids, it.safe_sampler) for it in outputs] == [(it, None) for it in expected]


def test_a_wrong_prefix_is_a_mismatch_and_is_evicted(llm, tiny_llama, log):
    with counted(llm, match=1):
        generate(llm, TEXT)
    zero_the_cache(llm)
    with counted(llm, mismatch=1):
        (spoiled,) = generate(llm, TEXT)
    with counted(llm, match=1):
        (later,) = generate(llm, TEXT)

    assert spoiled.token_ids != later.token_ids == tiny_llama.greedy(TEXT, 6)
    (line,) = log
    assert "audit mismatch from output position 0" in line
    assert "32 of its prompt tokens came from a cache, and it had no speculative drafts" in line
    assert "fills" not in line


def test_the_log_names_the_position_at_which_kv_went_wrong(llm, log):
    from vllm import SamplingParams

    with counted(llm, mismatch=1):
        llm.llm_engine.add_request("late", TEXT, SamplingParams(temperature=0, max_tokens=14))
        (request,) = core(llm).scheduler.requests.values()
        while request.num_computed_tokens < len(TEXT) + 5:
            llm.llm_engine.step()
        zero_the_cache(llm)
        while llm.llm_engine.has_unfinished_requests():
            llm.llm_engine.step()
    assert "from output position 6" in log[0]
    assert "0 of its prompt tokens" in log[0]


def test_a_decode_kernel_that_is_always_wrong_is_a_mismatch(llm, monkeypatch):
    from vllm.v1.attention.backends import triton_attn

    def attend(**call):
        stock(**call)
        if call["max_seqlen_q"] == 1 and call["max_seqlen_k"] > wrong_from:
            call["out"].neg_()

    stock, wrong_from = triton_attn.unified_attention, 0
    monkeypatch.setattr(triton_attn, "unified_attention", attend)
    with counted(llm, mismatch=1):
        generate(llm, TEXT, 12)
    wrong_from = len(TEXT)  # No probe is this long, so it looks like the prompt's own doing.
    with counted(llm, skipped=1, unstable=1):
        generate(llm, TEXT, 12)


def test_a_healed_request_matches_and_a_failed_one_is_skipped(llm):
    with fault(llm, "attention", steps=[3]), counted(llm, match=1, dead=1, healed=1):
        assert generate(llm, TEXT)[0].safe_sampler == RETRIED
    with counted(llm, skipped=1, unsupported=1, dead=1, failed=1, invalid_logits=1):
        generate(llm, POISON)


def test_nan_in_a_replay_is_nobodys_error(llm):
    with fault(llm, "attention", steps=[2]), counted(llm, skipped=1, not_finite=1):
        core(llm).scheduler._examiner._noise.probed = 0  # So that the third step is the replay.
        generate(llm, "hello", 2)


def test_a_request_with_an_adapter_is_replayed_with_it(llm, adapter, tiny_llama):
    lora = adapter("strong")
    with counted(llm, match=1):
        (output,) = generate(llm, TEXT, lora_request=lora)
    assert output.token_ids != tiny_llama.greedy(TEXT, 6)
    zero_the_cache(llm)
    with counted(llm, mismatch=1):
        generate(llm, TEXT, lora_request=lora)


def test_an_adapter_that_has_been_displaced_is_not_loaded_again(llm, adapter):
    first, second = adapter("first"), adapter("second")
    with counted(llm, match=1, skipped=1, load=1):
        generate(llm, TEXT, lora_request=first)
        shutil.rmtree(first.lora_path)
        generate(llm, TEXT, lora_request=second)


def test_an_adapter_for_lm_head_raises_no_alarm(llm, adapter):
    lora = adapter("head")
    with open(f"{lora.lora_path}/adapter_config.json", "w") as config:  # noqa: PTH123
        config.write('{"r": 8, "lora_alpha": 8, "target_modules": ["lm_head"]}')
    weights = {"A": torch.randn(8, 64), "B": torch.randn(VOCAB_SIZE, 8) / 100}
    weights = {f"base_model.model.lm_head.lora_{x}.weight": it for x, it in weights.items()}
    save_file(weights, f"{lora.lora_path}/adapter_model.safetensors")
    before = counts(llm)
    generate(llm, TEXT, lora_request=lora)
    settle(llm)
    assert set(counts(llm) - before) in ({"match"}, {"skipped", "unstable"})


def test_weights_that_are_loaded_meanwhile_are_no_mismatch(llm, tiny_llama):
    model, name = runner(llm).get_model(), "model.norm.weight"
    norm = load_file(f"{tiny_llama.path}/model.safetensors")[name]
    with counted(llm, skipped=1, weights=1):
        generate(llm, TEXT)
        model.load_weights([(name, -norm)])  # As a trainer in this process does.
    model.load_weights([(name, norm)])


@pytest.mark.parametrize("call", ["reset_prefix_cache", "collective_rpc", "sleep"])
def test_a_trainers_call_ends_audits_at_once(llm, call):
    scheduler = core(llm).scheduler
    with counted(llm, skipped=2, weights=2):
        generate(llm, [TEXT * 3, TEXT * 4], 2)
        while not scheduler.kv_cache_manager.usage:
            llm.llm_engine.engine_core.get_output()
        args = {"reset_prefix_cache": (), "collective_rpc": ("cure",), "sleep": (0,)}[call]
        assert getattr(llm, call)(*args) is not False
        assert (scheduler.kv_cache_manager.usage, scheduler.has_unfinished_requests()) == (0, False)
        if call == "sleep":
            llm.wake_up()
