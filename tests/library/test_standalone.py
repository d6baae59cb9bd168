"""`sample`, as someone with logits and no engine calls it."""

import numpy as np
import pytest
import torch

from tests.sampling.backends import (
    LAYOUTS,
    bits,
    faulty_logits,
    lay_out,
    load_backend,
    random_logits,
)
from vllm_safe_sampler.contract.verdict import Verdict
from vllm_safe_sampler.library.standalone import sample
from vllm_safe_sampler.sampling import fused_reference
from vllm_safe_sampler.sampling.rows import RowParams

FLAT = torch.zeros(8, 5000)


@pytest.fixture(autouse=True)
def cpu_kernels():
    load_backend("cpu")
    torch.manual_seed(0)


@pytest.mark.parametrize("convert", [list, tuple, np.array, torch.tensor])
def test_parameters_may_differ_by_row(convert):
    logits = random_logits(4, 1000, torch.bfloat16)
    given = {
        "temperature": [0, 0.7, 1, 2],
        "top_k": [-1, 0, 5, 2**40],
        "top_p": [1, 0.5, 1, 0.9],
        "min_p": [0, 0, 0.1, 0.01],
        "seed": [1, -(2**63), 2**63 - 1, 4],
    }
    tables = {name: torch.tensor(values) for name, values in given.items()}
    tables |= {"seeds": tables.pop("seed"), "top_k": torch.tensor([1000, 1000, 5, 1000])}
    params = RowParams(torch.arange(4), torch.zeros(4, dtype=torch.int64), **tables)

    tokens, verdicts = sample(logits, **{name: convert(values) for name, values in given.items()})
    assert tokens.tolist() == fused_reference.fused_sample(logits, params)[0].tolist()
    assert verdicts.tolist() == [Verdict.HEALTHY] * 4


@pytest.mark.parametrize(
    "greedy", [{"temperature": 0}, {"top_k": np.int8(1)}, {"top_p": 1e-50}, {"min_p": 1}], ids=str
)
def test_scalars_apply_to_every_row(greedy):
    logits = random_logits(16, 300)
    assert sample(logits, **greedy)[0].tolist() == logits.argmax(dim=-1).tolist()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_faulty_logits_are_judged_but_left_alone(layout):
    logits, whole = lay_out(faulty_logits(500, torch.float16), layout, "cpu")
    before, repaired = bits(whole).clone(), logits.clone()
    expected_verdicts = fused_reference.guard(repaired)
    tokens, verdicts = sample(logits, temperature=0)
    assert torch.equal(bits(whole), before)
    assert verdicts.tolist() == expected_verdicts.tolist()
    assert tokens.tolist() == repaired.argmax(dim=-1).tolist()


def test_other_kinds_of_logits_are_accepted():
    row = torch.tensor([[0.0, torch.nan, 3.0, 1.0]])
    for logits in (row.double(), row.clone().requires_grad_() * 2, row.to(torch.float8_e5m2)):
        assert [result.tolist() for result in sample(logits, 0)] == [[2], [Verdict.DAMAGED]]
    assert sample(row.expand(3, 4), 0)[1].tolist() == [Verdict.DAMAGED] * 3
    assert sample(torch.empty(0, 4), top_k=[], seed=[])[0].shape == (0,)


@pytest.mark.parametrize(
    ("row", "temperature", "expected"),
    [
        (torch.full((4,), -1e9), 1, [0.25] * 4),
        (torch.tensor([3e38, -3e38, 3e38]), 0.5, [0.5, 0, 0.5]),
        (torch.tensor([5.0, 4.0, 5.0]).half(), 1e-9, [0.5, 0, 0.5]),
        (torch.tensor([5.0, 4.0, 5.0]), 1e-60, [0.5, 0, 0.5]),
        (torch.tensor([0.0, 1.0]) + 2**23, 0.7, [0.1933, 0.8067]),
        (torch.tensor([0.0, 1.0, torch.nan]).double() - 1e12, 1, [0.2689, 0.7311, 0]),
        (torch.tensor([1e300, 1e300, 0], dtype=torch.float64), 1, [0.5, 0.5, 0]),
    ],
)
def test_huge_scaled_logits_draw_their_softmax(row, temperature, expected):
    tokens, verdicts = sample(row.expand(20_000, -1), temperature)
    shares = tokens.bincount(minlength=len(row)) / len(tokens)
    assert shares.tolist() == pytest.approx(expected, abs=0.012)
    assert (verdicts < Verdict.EMPTY).all()


def test_one_seed_repeats_but_gives_each_row_its_own_noise():
    tokens = sample(FLAT, seed=7)[0].tolist()
    assert sample(FLAT, seed=torch.tensor(7))[0].tolist() == tokens
    assert len(set(tokens)) == len(FLAT)
    assert sample(FLAT, seed=8)[0].tolist() != tokens


def test_a_row_with_its_own_seed_ignores_the_batch():
    tokens = sample(FLAT, seed=range(8))[0].tolist()
    assert sample(FLAT[:2], seed=[5, 3])[0].tolist() == [tokens[5], tokens[3]]


@pytest.mark.parametrize("generator", [None, torch.Generator()])
def test_generators_give_fresh_noise_in_a_repeatable_order(generator):
    def two_steps():
        (generator or torch).manual_seed(3)
        return [sample(FLAT, seed=generator)[0].tolist() for _ in range(2)]

    first, second = two_steps()
    assert first != second
    assert two_steps() == [first, second]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"temperature": -1}, ValueError, "temperature must be .* got -1$"),
        ({"temperature": 1e39}, ValueError, "temperature must be a finite number"),
        ({"temperature": None}, TypeError, "temperature must be"),
        ({"temperature": "0.7"}, TypeError, "temperature must be .* got '0.7'"),
        ({"temperature": [1, torch.nan]}, ValueError, "got nan for row 1"),
        ({"top_k": 2.5}, TypeError, "top_k must be an integer"),
        ({"top_k": True}, TypeError, "top_k must be an integer"),
        ({"top_k": -2}, ValueError, "top_k must be"),
        ({"top_p": 0}, ValueError, "top_p must be a number above 0"),
        ({"top_p": [0.5]}, ValueError, "one value for each of the 2 rows"),
        ({"top_p": [0.5, [0.5]]}, TypeError, "top_p must be"),
        ({"min_p": 1.5}, ValueError, "min_p must be"),
        ({"seed": 2**63}, ValueError, "seed must be a signed 64-bit integer"),
        ({"seed": 0.5}, TypeError, "seed must be"),
        ({"logits": torch.zeros(4)}, ValueError, r"shape \[rows, vocabulary\].* got \[4\]"),
        ({"logits": torch.zeros(2, 0)}, ValueError, "at least one token"),
        ({"logits": torch.zeros(2, 4).long()}, TypeError, "not torch.int64"),
        ({"logits": np.zeros((2, 4))}, TypeError, "not ndarray"),
        ({"logits": torch.zeros(2, 4).to_sparse()}, TypeError, "dense"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arguments_are_named(arguments, error, message):
    with pytest.raises(error, match=message):
        sample(**{"logits": torch.zeros(2, 4)} | arguments)
