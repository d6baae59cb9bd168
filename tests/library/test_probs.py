import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._subclasses import FakeTensorMode

from vllm_safe_sampler.contract.verdict import Verdict
from vllm_safe_sampler.library import probs as probs_module
from vllm_safe_sampler.library.probs import (
    DeadRowsError,
    RepairedRowsWarning,
    safe_multinomial,
    sanitize_probs,
)

nan, inf = torch.nan, torch.inf
DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


def seeded():
    return torch.Generator().manual_seed(0)


def healthy(*shape):
    return torch.randn(*shape, generator=seeded()).softmax(dim=-1)


def same_bits(a, b):
    return torch.equal(a.contiguous().view(torch.uint8), b.contiguous().view(torch.uint8))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("row", "expected", "verdict"),
    [
        ([3, 0, -0.0, 1], [3, 0, 0, 1], Verdict.HEALTHY),
        ([0.375, nan, 0, 0.125], [0.75, 0, 0, 0.25], Verdict.DAMAGED),
        ([0.375, -0.5, 0, 0.125], [0.75, 0, 0, 0.25], Verdict.DAMAGED),
        ([0.375, -inf, 0, 0.125], [0.75, 0, 0, 0.25], Verdict.DAMAGED),
        ([inf, 60000, inf, 0], [0.5, 0, 0.5, 0], Verdict.DAMAGED),
        ([inf, nan, 1, 0], [1, 0, 0, 0], Verdict.DAMAGED),
        ([0, 0, 0, 0], [0.25] * 4, Verdict.DEAD),
        ([nan, 0, 0, 0], [0.25] * 4, Verdict.DEAD),
        ([nan, -1, 1, inf], [0.25] * 4, Verdict.DEAD),
    ],
)
def test_rules(row, expected, verdict, dtype):
    safe, verdicts = sanitize_probs(torch.tensor(row, dtype=dtype))
    assert verdicts.item() == verdict
    torch.testing.assert_close(safe, torch.tensor(expected, dtype=dtype), atol=1e-6, rtol=0)


def test_one_percent_of_a_row_is_the_most_that_is_repaired():
    probs = healthy(2, 1000)
    probs[0, :10] = probs[1, :11] = nan
    assert sanitize_probs(probs)[1].tolist() == [Verdict.DAMAGED, Verdict.DEAD]


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    st.sampled_from(DTYPES),
    st.lists(
        st.lists(st.floats(min_value=0) | st.floats(), min_size=5, max_size=5),
        min_size=1,
        max_size=6,
    ),
)
def test_torch_can_sample_every_result_and_its_own_rows_are_untouched(dtype, rows):
    probs = torch.tensor(rows, dtype=torch.float64).to(dtype)
    before = probs.clone()
    safe, verdicts = sanitize_probs(probs)
    assert same_bits(probs, before)
    assert safe.data_ptr() != probs.data_ptr()
    torch.multinomial(safe, 1)
    # The path that accelerators take must agree with the shortcut taken here.
    assert torch.equal(probs_module._repair(probs)[1], verdicts)
    for row, safe_row, verdict in zip(probs, safe, verdicts, strict=True):
        if verdict == Verdict.HEALTHY:
            assert same_bits(row, safe_row)
        else:
            with pytest.raises(RuntimeError):
                torch.multinomial(row, 1)


def test_a_row_of_zeros_is_found_among_healthy_rows():
    assert sanitize_probs(torch.tensor([[0.5, 0.5], [0, 0]]))[1].tolist() == [0, Verdict.DEAD]


def test_any_shape_and_strides():
    probs = healthy(7, 3, 2).permute(2, 1, 0)
    probs[1, 2] = nan
    safe, verdicts = sanitize_probs(probs)
    assert verdicts.tolist() == [[0, 0, 0], [0, 0, Verdict.DEAD]]
    assert torch.equal(safe[0], probs[0])
    assert sanitize_probs(torch.ones(0, 5))[1].shape == (0,)


def test_healthy_rows_keep_their_gradient():
    probs = torch.tensor([[0.5, 0.5], [nan, nan]], requires_grad=True)
    sanitize_probs(probs)[0].sum().backward()
    assert probs.grad.tolist() == [[1, 1], [0, 0]]


def test_the_host_never_reads_a_device_tensor():
    # A fake tensor has no values, so any read raises.
    with FakeTensorMode():
        safe, verdicts = sanitize_probs(torch.empty(3, 8, dtype=torch.float16, device="meta"))
    assert (safe.shape, safe.dtype, verdicts.shape) == ((3, 8), torch.float16, (3,))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("shape", [(50,), (4, 50)])
@pytest.mark.parametrize(("num_samples", "replacement"), [(1, False), (2, False), (70, True)])
def test_healthy_draws_are_those_of_torch(shape, num_samples, replacement):
    probs, out = healthy(*shape), torch.empty(0, dtype=torch.long)
    drawn = safe_multinomial(probs, num_samples, replacement, generator=seeded(), out=out)
    assert drawn is out
    assert torch.equal(out, torch.multinomial(probs, num_samples, replacement, generator=seeded()))


def test_a_damaged_row_is_repaired_aloud_and_its_neighbour_draws_as_usual():
    probs = healthy(2, 4)
    expected = torch.multinomial(probs, 200, True, generator=seeded())
    probs[0, 1] = nan
    with pytest.warns(RepairedRowsWarning):
        drawn = safe_multinomial(probs, 200, True, generator=seeded())
    assert set(drawn[0].tolist()) == {0, 2, 3}
    assert torch.equal(drawn[1], expected[1])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("unusable", [0, nan])
def test_an_entry_of_probability_zero_is_never_drawn(unusable):
    probs = torch.tensor([[0.2, 0.3, 0.5], [0.5, unusable, 0.5]])
    assert sorted(safe_multinomial(probs, 2)[1].tolist()) == [0, 2]
    with pytest.raises(RuntimeError, match=r"^no_allowed_token: rows \[1\] .* fewer than 3"):
        safe_multinomial(probs, 3)


def test_dead_rows_are_listed_and_nothing_is_drawn():
    probs, generator = healthy(4, 50), seeded()
    probs[1], probs[2, 0], probs[3] = nan, nan, 0
    with pytest.raises(RuntimeError, match="probability tensor contains either"):
        torch.multinomial(probs, 2)
    with pytest.raises(DeadRowsError, match=r"^invalid_logits: rows \[1, 3\].*bfloat16") as caught:
        safe_multinomial(probs, 2, generator=generator)
    assert pickle.loads(pickle.dumps(caught.value)).rows == [1, 3]
    assert torch.equal(generator.get_state(), seeded().get_state())


@pytest.mark.parametrize(
    ("probs", "error", "message"),
    [
        ([0.5, 0.5], TypeError, "not list"),
        (torch.ones(3, dtype=torch.long), TypeError, "not torch.int64"),
        (torch.ones(3).to(torch.float8_e5m2), TypeError, "16 bits or more"),
        (torch.tensor(1.0), ValueError, "at least one category"),
        (torch.ones(2, 0), ValueError, "at least one category"),
    ],
)
def test_bad_input_is_named(probs, error, message):
    with pytest.raises(error, match=message):
        sanitize_probs(probs)
    with pytest.raises(error, match=message):
        safe_multinomial(probs, 1)
