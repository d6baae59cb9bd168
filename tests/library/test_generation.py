"""`safe_generate` beside stock `generate`, on GPT-2 and on a tiny BLOOM."""

import copy
import itertools
from contextlib import contextmanager

import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor
from transformers import AutoModelForCausalLM, AutoTokenizer, BloomConfig, T5Config
from transformers import AutoModelForSeq2SeqLM as Seq2Seq

from tests.library.host_waits import BLOCKING_COPY, waits_and_sorts
from tests.support.gpu_path import DEVICE, gpu_path
from vllm_safe_sampler.contract.verdict import Verdict
from vllm_safe_sampler.library.generation import safe_generate

pytestmark = pytest.mark.slow

HEALTHY, DAMAGED, EMPTY, DEAD = Verdict
nan, inf = torch.nan, torch.inf
PAD, EOS, VOCAB = 3, 2, 300
PROMPTS = torch.tensor([[PAD, PAD, 10, 11], [20, 21, 22, 23], [PAD, 30, 31, 32]])
BATCH = {"input_ids": PROMPTS, "attention_mask": PROMPTS != PAD, "max_new_tokens": 6}
MODES = {
    "greedy": {},
    "sampling": {"do_sample": True, "temperature": 0.8, "top_p": 0.95, "eta_cutoff": 1e-3},
    "beams": {"num_beams": 3},
    "beam sampling": {"num_beams": 3, "do_sample": True},
}
every_mode = pytest.mark.parametrize("mode", MODES.values(), ids=MODES)


@pytest.fixture(scope="module")
def bloom():
    torch.manual_seed(0)
    config = BloomConfig(
        vocab_size=VOCAB, hidden_size=32, n_layer=2, n_head=4, pad_token_id=PAD, eos_token_id=EOS
    )
    config.initializer_range = 0.3
    return AutoModelForCausalLM.from_config(config).eval()


def stock(model, **kwargs):
    torch.manual_seed(1)
    return model.generate(**kwargs)


def safe(model, **kwargs):
    torch.manual_seed(1)
    return safe_generate(model, **kwargs)


@contextmanager
def planted(model, value, *, prompt=1, tokens=slice(None), step=2, prompts=3):
    """From `step` on, the model's logits for these tokens of one prompt are `value`."""
    steps = itertools.count()

    def plant(module, args, logits):
        if next(steps) >= step:
            logits.view(prompts, -1, logits.shape[-1])[prompt, :, tokens] = value

    with model.lm_head.register_forward_hook(plant):
        yield


def allow_only(tokens, *, prompt=1, step=2):
    def mask(input_ids, scores):
        if input_ids.shape[1] >= PROMPTS.shape[1] + step:
            banned = [token for token in range(VOCAB) if token not in tokens]
            scores.view(len(PROMPTS), -1, VOCAB)[prompt, :, banned] = -inf
        return scores

    return [mask]


def assert_only_the_middle_prompt_failed(result, expected, mode, verdict, name):
    assert result.verdicts == [HEALTHY, verdict, HEALTHY]
    assert list(result.errors) == [1]
    assert result.errors[1].startswith(name)
    assert "position 2" in result.errors[1]
    expected[1, 4 if "num_beams" in mode else 6 :] = PAD
    assert result.sequences.tolist() == expected.tolist()


@every_mode
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"repetition_penalty": 1.3, "no_repeat_ngram_size": 2, "forced_eos_token_id": EOS},
        {"eos_token_id": list(range(0, VOCAB, 4)), "early_stopping": True},
        {"eos_token_id": list(range(0, VOCAB, 4)), "length_penalty": 2.0, "top_k": 0},
    ],
)
def test_healthy_calls_give_stock_tokens_and_scores(bloom, mode, options):
    options = {**BATCH, **mode, **options, "return_dict_in_generate": True, "output_scores": True}
    options["num_return_sequences"] = 2 if mode else 1
    result, expected = safe(bloom, **options), stock(bloom, **options)
    assert torch.equal(result.sequences, expected.sequences)
    assert torch.equal(torch.stack(result.output.scores), torch.stack(expected.scores))
    assert (result.verdicts, result.errors) == ([HEALTHY] * len(expected.sequences), {})


@every_mode
@pytest.mark.parametrize(
    ("value", "tokens"), [(nan, slice(None)), (nan, slice(4)), (inf, 7), (-inf, slice(None))]
)
def test_a_dead_sequence_ends_alone(bloom, mode, value, tokens):
    with planted(bloom, value, tokens=tokens):
        result = safe(bloom, **BATCH, **mode)
    expected = stock(bloom, **BATCH, **mode)
    assert_only_the_middle_prompt_failed(result, expected, mode, DEAD, "invalid_logits")


@every_mode
@pytest.mark.parametrize("remove_invalid_values", [False, True])
def test_an_empty_sequence_ends_alone(bloom, mode, remove_invalid_values):
    options = {**BATCH, **mode, "remove_invalid_values": remove_invalid_values}
    result = safe(bloom, **options, logits_processor=allow_only([]), min_new_tokens=6)
    expected = stock(bloom, **options, min_new_tokens=6)
    assert_only_the_middle_prompt_failed(result, expected, mode, EMPTY, "no_allowed_token")


@every_mode
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_a_damaged_sequence_goes_on_without_the_nan_token(bloom, mode, dtype):
    bloom = copy.deepcopy(bloom).to(dtype)
    favourite = int(stock(bloom, **BATCH, **mode)[1, 6])
    with planted(bloom, -inf, tokens=favourite):
        expected = stock(bloom, **BATCH, **mode)
    with planted(bloom, nan, tokens=favourite):
        result = safe(bloom, **BATCH, **mode)
    assert (result.verdicts, result.errors) == ([HEALTHY, DAMAGED, HEALTHY], {})
    assert torch.equal(result.sequences, expected)


@every_mode
@pytest.mark.parametrize(
    "hiding",
    [
        {"suppress_tokens": list(range(100, 200))},
        {"remove_invalid_values": True},
        {"forced_eos_token_id": EOS, "max_new_tokens": 3},
    ],
)
def test_processors_cannot_hide_a_lost_shard(bloom, mode, hiding):
    with planted(bloom, nan, tokens=slice(100, 200)):
        result = safe(bloom, **{**BATCH, **mode, **hiding})
    assert result.verdicts == [HEALTHY, DEAD, HEALTHY]


def test_damage_that_leaves_no_allowed_token_is_the_models_fault(bloom):
    with planted(bloom, nan, tokens=7):
        assert safe(bloom, **BATCH, logits_processor=allow_only([7])).verdicts[1] == DEAD


@every_mode
def test_a_processor_may_force_a_token_with_infinity(bloom, mode):
    force = [lambda input_ids, scores: scores.index_fill(1, torch.tensor(7), inf)]
    options = {"return_dict_in_generate": True, "output_scores": True}
    result = safe(bloom, **BATCH, **mode, **options, logits_processor=force)
    assert result.verdicts == [HEALTHY] * 3
    assert (result.sequences[:, 4:] == 7).all()
    assert (torch.stack(result.output.scores)[..., 7] == 0).all()


def test_a_beam_that_a_processor_pushes_far_down_stays_there(bloom):
    options = {**BATCH, "num_beams": 3}
    options["logits_processor"] = [lambda ids, scores: scores - 1e6 * (ids[:, -1:] % 2)]
    assert torch.equal(safe(bloom, **options).sequences, stock(bloom, **options))


@every_mode
def test_only_plain_memory_reaches_the_kernels(bloom, mode):
    def through(processor):
        return safe(bloom, **BATCH, **mode, logits_processor=[lambda _, scores: processor(scores)])

    negated = through(lambda scores: torch._neg_view(-scores))
    assert torch.equal(negated.sequences, stock(bloom, **BATCH, **mode))
    with pytest.raises(ValueError, match="a logits processor turned shape"):
        through(lambda scores: scores.repeat(2, 1))
    with pytest.raises(TypeError, match="not TwoTensor"):
        through(lambda scores: TwoTensor(scores, scores))

    def shared_row(module, args, logits):
        return logits[:1].index_fill(2, torch.tensor(7), nan).expand_as(logits)

    with bloom.lm_head.register_forward_hook(shared_row):
        assert safe(bloom, **BATCH, **mode).verdicts == [DAMAGED] * 3
    with (
        bloom.lm_head.register_forward_hook(lambda _, __, logits: TwoTensor(logits, logits)),
        pytest.raises(TypeError, match="not TwoTensor"),
    ):
        safe(bloom, **BATCH, **mode)


def test_a_compiled_caller_gets_the_same_repair(bloom):
    with planted(bloom, nan, tokens=7, step=0):
        expected = safe(bloom, **BATCH)
        result = torch.compile(lambda: safe_generate(bloom, **BATCH), backend="aot_eager")()
    assert result.verdicts == [HEALTHY, DAMAGED, HEALTHY]
    assert torch.equal(result.sequences, expected.sequences)


def test_logits_that_the_temperature_overflows_end_alone(bloom):
    with planted(bloom, 3e38, tokens=7):
        result = safe(bloom, **BATCH, do_sample=True, temperature=0.5)
    assert result.verdicts == [HEALTHY, DEAD, HEALTHY]


@pytest.mark.parametrize("mode", [{}, {"num_beams": 2, "length_penalty": 0.0}])
def test_nan_after_a_sequence_has_finished_is_no_fault(bloom, mode):
    options = {**BATCH, **mode, "logits_processor": allow_only([EOS], step=1)}
    with planted(bloom, nan):
        result = safe(bloom, **options)
    assert result.verdicts == [HEALTHY] * 3
    assert torch.equal(result.sequences, stock(bloom, **options))


def test_an_empty_beam_drops_out_and_places_left_unfilled_are_errors(bloom):
    def two_answers(input_ids, scores):
        allowed = {23: [7, 8, 9], 7: [EOS], 8: [], 9: [EOS]}
        mask = torch.full_like(scores, -inf)
        for row, last in enumerate(input_ids[:, -1].tolist()):
            mask[row, allowed.get(last, [])] = 0
        return scores + mask

    beams = {"num_beams": 3, "num_return_sequences": 3, "max_new_tokens": 6}
    result = safe(bloom, inputs=PROMPTS[1:2], logits_processor=[two_answers], **beams)
    assert result.verdicts == [HEALTHY, HEALTHY, EMPTY]
    assert sorted(result.sequences[:2, 4:6].tolist()) == [[7, EOS], [9, EOS]]
    assert (result.sequences[2, 4:] == PAD).all()


@every_mode
def test_generation_stops_when_every_sequence_has_failed(bloom, mode):
    with planted(bloom, nan, prompt=slice(None), step=0):
        result = safe(bloom, **BATCH, **mode)
    assert result.verdicts == [DEAD] * 3
    assert result.sequences[:, 4:].tolist() == [[] if "num_beams" in mode else [PAD]] * 3


def test_a_streamer_sees_padding_and_raw_logits_keep_the_nan(bloom):
    class Streamer(list):
        put, end = list.append, list.reverse

    streamer = Streamer()
    options = {"return_dict_in_generate": True, "output_logits": True, "eos_token_id": None}
    with planted(bloom, nan):
        result = safe(bloom, **BATCH, **options, do_sample=True, streamer=streamer)
    assert [int(tokens[1]) for tokens in streamer[:4]] == [PAD] * 4
    assert result.output.logits[2][1].isnan().all()


@every_mode
def test_encoder_decoder(mode):
    torch.manual_seed(0)
    sizes = {"d_model": 16, "d_kv": 4, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    t5 = Seq2Seq.from_config(T5Config(vocab_size=VOCAB, decoder_start_token_id=0, **sizes)).eval()
    with planted(t5, nan):
        result = safe(t5, **BATCH, **mode)
    assert result.verdicts == [HEALTHY, DEAD, HEALTHY]
    assert torch.equal(result.sequences[::2], stock(t5, **BATCH, **mode)[::2])


def test_what_cannot_be_guarded_is_refused(bloom):
    one = {"inputs": PROMPTS[1:2], "max_new_tokens": 3}
    for unguarded in (
        {"assistant_model": bloom},
        {"prompt_lookup_num_tokens": 2},
        {"custom_generate": lambda model, input_ids, **kwargs: input_ids},
    ):
        with pytest.raises(ValueError, match="cannot guard assisted generation"):
            safe_generate(bloom, **one, **unguarded)
    with pytest.raises(ValueError, match="temperature=1e-40"):
        safe_generate(bloom, **one, do_sample=True, temperature=1e-40)
    with pytest.raises(ValueError, match="pad_token_id"):
        safe_generate(bloom, **one, pad_token_id=None, eos_token_id=None)


def test_gpt2_beside_remove_invalid_values():
    gpt2 = AutoModelForCausalLM.from_pretrained("openai-community/gpt2")
    tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2", padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    batch = tokenizer(["The capital of France is", "Hello"], padding=True, return_tensors="pt")
    options = {**batch, "max_new_tokens": 4, "do_sample": True}
    expected = stock(gpt2, **options)

    def spoiled(generate, **more):
        with planted(gpt2, nan, prompts=2, step=1):
            return generate(gpt2, **options, **more)

    with pytest.raises(RuntimeError, match="probability tensor contains either"):
        spoiled(stock)
    invented = spoiled(stock, remove_invalid_values=True)[1, -3:]
    assert (invented != tokenizer.pad_token_id).all()
    assert (invented != expected[1, -3:]).all()

    result = spoiled(safe)
    expected[1, -3:] = tokenizer.pad_token_id
    assert torch.equal(result.sequences, expected)
    assert list(result.errors) == [1]


def test_report_bloom_on_deepspeed_inference(bloom, monkeypatch):
    """A layer's activations grow with the position, and overflow float16 on the long prompt."""
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    import deepspeed

    def grow(module, args, hidden):
        if hidden.shape[1] > 1:
            hidden[(PROMPTS != PAD).cumsum(dim=1) > 3] *= 60000

    engine = deepspeed.init_inference(copy.deepcopy(bloom), dtype=torch.float32)
    engine.module.half()  # DeepSpeed's own conversion refuses float16 on most CPUs.
    expected = stock(engine, **BATCH, do_sample=True)
    engine.module.transformer.h[0].mlp.dense_h_to_4h.register_forward_hook(grow)

    with pytest.raises(RuntimeError, match="probability tensor contains either"):
        stock(engine, **BATCH, do_sample=True)

    result = safe(engine, **BATCH, do_sample=True)
    assert result.verdicts == [HEALTHY, DEAD, HEALTHY]
    assert torch.equal(result.sequences[::2], expected[::2])
    assert "position 0" in result.errors[1]
    assert "bfloat16" in result.errors[1]

    engine.module.bfloat16()
    assert safe(engine, **BATCH, do_sample=True).errors == {}


@every_mode
def test_a_step_on_a_gpu_waits_and_sorts_no_more_than_in_stock(bloom, mode):
    model, prompt = copy.deepcopy(bloom).to(DEVICE), PROMPTS[1:2].to(DEVICE)

    def count(generate, steps):
        with gpu_path(), waits_and_sorts() as found:
            generate(model, input_ids=prompt, min_new_tokens=steps, max_new_tokens=steps, **mode)
        # Under the interpreter, a move between two GPUs looks like one from the host.
        return sum(name != BLOCKING_COPY for name in found)

    assert 0 < count(safe, 4) - count(safe, 2) == count(stock, 4) - count(stock, 2)
