"""`guard_model` behind a real pipeline, and through copies and wrappers."""

import copy
import functools
import inspect
import pickle
import warnings

import pytest
import torch
import transformers

from scripts.harness.tiny import POISON
from vllm_safe_sampler import (
    FailedRowsError,
    RepairedRowsWarning,
    Verdict,
    guard_model,
    safe_generate,
    unguard_model,
)

pytestmark = pytest.mark.slow

PROMPTS = ["hello", f"a{POISON}", "good day", "and", f"two {POISON}"]
HEALTHY_PROMPTS = [prompt.replace(POISON, "-") for prompt in PROMPTS]
TORCHS_ERROR = "probability tensor contains either"


@pytest.fixture
def model(tiny_llama):
    return copy.deepcopy(tiny_llama.model)


@pytest.fixture
def pipe(tiny_llama):
    pipe = transformers.pipeline("text-generation", tiny_llama.path, device="cpu", batch_size=3)
    pipe.tokenizer.pad_token, pipe.tokenizer.padding_side = pipe.tokenizer.eos_token, "left"
    return pipe


@pytest.fixture
def batch(tiny_llama):
    """The second row is dead."""
    input_ids = torch.tensor([tiny_llama.encode(text) for text in ("hi", f"h{POISON}")])
    return {"input_ids": input_ids, "max_new_tokens": 2, "do_sample": True}


def answers(pipe, prompts, **options):
    torch.manual_seed(0)
    options = {"max_new_tokens": 4, "do_sample": True, "return_full_text": False, **options}
    return [[each["generated_text"] for each in result] for result in pipe(prompts, **options)]


def test_a_pipeline_finishes_its_batch_and_raises_with_the_cause(pipe, tiny_llama):
    expected = answers(pipe, HEALTHY_PROMPTS)
    with pytest.raises(RuntimeError, match=TORCHS_ERROR):
        answers(pipe, PROMPTS)

    guard_model(pipe.model)
    assert answers(pipe, HEALTHY_PROMPTS) == expected
    with pytest.raises(FailedRowsError, match="1 of 3 rows failed, first row 1: invalid_l") as info:
        answers(pipe, PROMPTS)
    error = pickle.loads(pickle.dumps(info.value))
    assert [fault.prompt_ids for fault in error.faults] == [tiny_llama.encode(PROMPTS[1])]
    texts = pipe.tokenizer.batch_decode(error.generation.sequences[:, -4:])
    assert texts[::2] == [expected[0][0], expected[2][0]]


@pytest.mark.parametrize("mode", [{}, {"do_sample": False, "num_beams": 2}], ids=str)
def test_a_listener_hears_of_every_failed_row_and_the_pipeline_goes_on(pipe, mode):
    expected = answers(pipe, HEALTHY_PROMPTS, num_return_sequences=2, **mode)
    expected[1] = expected[4] = ["", ""]
    faults = []
    guard_model(pipe.model, on_fault=faults.append)
    assert answers(pipe, PROMPTS, num_return_sequences=2, **mode) == expected
    failed = [pipe.tokenizer.decode(fault.prompt_ids) for fault in faults]
    assert failed == [PROMPTS[1]] * 2 + [PROMPTS[4]] * 2
    assert all(fault.message.startswith("invalid_logits") for fault in faults)


def test_a_row_that_fails_midway_does_not_pass_as_a_short_answer(pipe, tiny_llama):
    def third_token(row, input_ids):
        return [tiny_llama.poison_id] if len(input_ids) == 4 else [9]

    faults = []
    guard_model(pipe.model, on_fault=faults.append)
    assert answers(pipe, ["hi"], prefix_allowed_tokens_fn=third_token) == [[""]]
    assert "output position 3" in faults[0].message


def test_every_repair_is_told(pipe, tiny_llama):
    banned = tiny_llama.greedy("hi", 1)
    expected = pipe.tokenizer.decode(tiny_llama.greedy("hi", 4, banned))
    guard_model(pipe.model).lm_head.weight.data[banned] = torch.nan
    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("default")
        for _ in range(2):
            assert answers(pipe, ["hi"], do_sample=False) == [[expected]]
    assert [each.category for each in told].count(RepairedRowsWarning) == 2

    faults = []
    guard_model(pipe.model, on_fault=faults.append)
    assert answers(pipe, ["hi"], do_sample=False) == [[expected]]
    assert [fault.verdict for fault in faults] == [Verdict.DAMAGED]


def test_guarding_twice_replaces_the_listener_and_one_call_undoes_it(model, batch):
    before, signature, first, second = dict(vars(model)), inspect.signature(model.generate), [], []
    guard_model(guard_model(model, first.append), second.append)
    output = model.generate(**batch, return_dict_in_generate=True)
    assert (output.sequences.shape, len(first), len(second)) == ((2, 4), 0, 1)
    assert inspect.signature(model.generate) == signature
    assert vars(unguard_model(model)) == before
    with pytest.raises(RuntimeError, match=TORCHS_ERROR):
        unguard_model(model).generate(**batch)


def test_another_librarys_generate_is_kept(model, batch):
    model.generate = theirs = functools.partial(model.generate, num_return_sequences=2)
    faults = []
    guard_model(model, faults.append).generate(**batch)
    assert [fault.row for fault in faults] == [2, 3]
    assert unguard_model(model).generate is theirs


def test_safe_generate_still_returns_its_errors(model, batch):
    assert list(safe_generate(guard_model(model), **batch).errors) == [1]


def test_the_guard_stays_when_a_trainer_takes_its_wrapper_off(model, batch):
    guard_model(torch.nn.DataParallel(model))
    with pytest.raises(FailedRowsError):
        model.generate(**batch)


def test_a_copy_uses_its_own_weights_and_tells_the_same_listener(model, batch):
    class Listener:
        def __init__(self):
            self.rows = []

        def note(self, fault):
            self.rows.append(fault.row)

    listener = Listener()
    twin = copy.deepcopy(guard_model(model, listener.note))
    twin.lm_head.weight.fill_(torch.nan)
    twin.generate(**batch)
    model.generate(**batch)
    assert listener.rows == [0, 1, 1]


def test_a_pickled_model_raises_and_a_saved_one_is_stock(model, batch, tmp_path):
    model.save_pretrained(tmp_path / "stock")
    guard_model(model, lambda fault: None).save_pretrained(tmp_path / "guarded")
    stock, guarded = (
        {file.name: file.read_bytes() for file in (tmp_path / name).iterdir()}
        for name in ("stock", "guarded")
    )
    assert guarded == stock
    with pytest.raises(FailedRowsError):
        pickle.loads(pickle.dumps(model)).generate(**batch)


def test_a_fault_in_an_earlier_pass_of_one_call_is_not_lost(model, batch):
    def in_two_passes(input_ids, **options):
        type(model).generate(model, input_ids, **options)
        return type(model).generate(model, input_ids[:1], **options)

    model.generate = in_two_passes
    with pytest.raises(RuntimeError, match=r"invalid_logits.*several passes"):
        guard_model(model).generate(**batch)
    assert model.generate(batch["input_ids"][:1], max_new_tokens=1).shape == (1, 3)


def test_what_cannot_be_guarded_is_refused(model, pipe):
    with pytest.raises(TypeError, match=r"not TextGenerationPipeline.*pass its \.model"):
        guard_model(pipe)
    with pytest.raises(TypeError, match="not LlamaModel"):
        guard_model(model.model)
    with pytest.raises(TypeError, match="on_fault must be callable, not list"):
        guard_model(model, [])
    with pytest.raises(ValueError, match="continuous batching"):
        guard_model(model).generate_batch([[5, 6]])
