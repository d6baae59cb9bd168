"""Both fused kernels against the reference, and all three against stock vLLM's Triton kernels."""

import functools

import pytest
import torch

from tests.sampling.backends import (
    DTYPES,
    LAYOUTS,
    bits,
    faulty_logits,
    lay_out,
    mixed_params,
    random_logits,
    row_params,
    to_device,
)
from vllm_safe_sampler.contract.verdict import Verdict
from vllm_safe_sampler.sampling import fused_reference


def check(backend, logits, params, layout="dense", flat_is_dead=False):
    """Tokens, verdicts and repairs are the reference's. Returns the tokens."""
    expected, expected_whole = lay_out(logits, layout, "cpu")
    expected_tokens, expected_verdicts = fused_reference.fused_sample(
        expected, params, None, flat_is_dead
    )
    actual, actual_whole = lay_out(logits, layout, backend.device)
    params = to_device(params, backend.device)
    tokens, verdicts = backend.kernels.fused_sample(actual, params, None, flat_is_dead)

    assert (tokens.dtype, verdicts.dtype) == (torch.int64, torch.int32)
    assert verdicts.tolist() == expected_verdicts.tolist()
    assert torch.equal(bits(actual_whole), bits(expected_whole))
    tokens, usable = tokens.cpu(), expected_verdicts < Verdict.EMPTY
    assert tokens[usable].tolist() == expected_tokens[usable].tolist()
    assert all(0 <= token < logits.shape[1] for token in tokens.tolist())
    return tokens


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_mixed_batches_match_the_reference(backend, dtype):
    for vocab in backend.size([1, 2, 63, 64, 65, 1000, 4097], [1, 1000]):
        rows = backend.size(200, 6)
        check(backend, random_logits(rows, vocab, dtype), mixed_params(rows, vocab))


@pytest.mark.slow
@pytest.mark.parametrize("vocab", [50_257, 262_144])
def test_large_vocabularies_match_the_reference(backend, vocab):
    rows = backend.size(4_000_000 // vocab, 1)
    for dtype in backend.size(DTYPES, DTYPES[:1]):
        check(backend, random_logits(rows, vocab, dtype), mixed_params(rows, vocab))


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0},
        {"temperature": 0.7},
        {"top_k": 1},
        {"top_k": 7},
        {"top_k": 2999},
        {"top_k": 2999, "top_p": 0.5},
        {"top_p": 0.999},
        {"top_p": 0.01},
        {"top_p": 1e-50},
        {"min_p": 1},
        {"min_p": 0.05, "top_k": 20, "top_p": 0.8, "temperature": 1.5},
        {"temperature": 1e-37, "top_p": 0.9},
        {"temperature": 1e30, "top_k": 50, "top_p": 0.9},
    ],
    ids=str,
)
def test_ties_and_masks_match_the_reference(backend, settings):
    rows = backend.size(24, 1)
    constant = torch.full((rows, 3000), -2.5)
    few_values = torch.tensor([0.0, -0.0, -1.0, -2.0])[torch.randint(4, (rows, 3000))]
    masked = random_logits(rows, 3000).masked_fill(torch.rand(rows, 3000) < 0.995, -torch.inf)
    logits = torch.cat([constant, few_values, masked, random_logits(rows, 3000)]).bfloat16()
    check(backend, logits, row_params(len(logits), **settings))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_faulty_rows_are_judged_and_repaired_while_sampling(backend, layout):
    for dtype in backend.size(DTYPES, [DTYPES[LAYOUTS.index(layout) % 3]]):
        logits = faulty_logits(333, dtype)
        check(backend, logits, mixed_params(*logits.shape), layout)


def test_guarded_logits_keep_their_verdicts_and_the_lowest_forced_token_wins(backend):
    logits = random_logits(6, 500)
    logits[:3, [70, 400]] = torch.inf
    params = mixed_params(*logits.shape)
    given = torch.tensor([0, 1, 0, 1, 0, 0], dtype=torch.int32)
    expected, _ = fused_reference.fused_sample(logits, params, given)

    actual = logits.to(backend.device, copy=True)
    tokens, verdicts = backend.kernels.fused_sample(
        actual, to_device(params, backend.device), given.to(backend.device, copy=True)
    )
    assert tokens.tolist() == [70, 70, 70, *expected[3:].tolist()]
    assert verdicts.tolist() == given.tolist()
    assert torch.equal(actual.cpu(), logits)


def test_a_temperature_that_overflows_the_logits_picks_the_best_allowed_token(backend):
    logits = torch.tensor([[-torch.inf, -3e38, -2e38], [1.0, 2e38, 3e38]])
    assert check(backend, logits, row_params(2, temperature=0.5, top_p=0.9)).tolist() == [2, 2]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("level", "step"), [(-(2.0**30), 2.0**23), (2.0**126, 2.0**119), (16, 0.125), (-16, 0.125)]
)
def test_a_huge_scaled_row_draws_as_it_would_around_zero(backend, level, step, dtype):
    if dtype == torch.float16 and abs(level) > 16:
        pytest.skip("beyond float16")
    rows = backend.size(200, 3)
    near_zero = step * -torch.randint(20, (rows, 300)).float()
    near_zero[:, 299] = 0
    params = mixed_params(rows, 300)
    params.temperature.mul_(abs(level) * 2.0 ** -torch.randint(18, 120, params.temperature.shape))
    expected, _ = fused_reference.fused_sample(near_zero, params)
    assert check(backend, (near_zero + level).to(dtype), params).tolist() == expected.tolist()


def test_differences_under_a_large_common_offset_keep_their_weight(backend):
    rows = backend.size(500, 8)
    near_zero = -torch.randint(6, (rows, 200)).float()
    near_zero[:, 7] = 0
    params = mixed_params(rows, 200)
    expected, _ = fused_reference.fused_sample(near_zero, params)
    assert check(backend, near_zero - 2.0**23, params).tolist() == expected.tolist()


def test_a_nucleus_that_ends_exactly_on_a_tied_token_stops_there(backend):
    logits = torch.full((backend.size(300, 12), 100), -torch.inf)
    logits[:, 50:60] = 1.5
    tokens = check(backend, logits, row_params(len(logits), temperature=0.7, top_p=0.2))
    assert set(tokens.tolist()) == {50, 51}


def test_top_k_keeps_every_allowed_token_when_there_are_fewer(backend):
    logits = torch.full((backend.size(100, 4), 4000), -torch.inf)
    logits[:, ::1000] = torch.finfo(torch.float32).min
    logits[:, 1] = -3e38
    check(backend, logits, row_params(len(logits), temperature=1e38, top_k=6))


def test_rows_may_share_a_slot_of_either_width(backend):
    params = mixed_params(6, 300)
    params = params._replace(slots=params.slots[[0, 0, 0, 1, 1, 2]].long())
    check(backend, random_logits(6, 300), params)


def test_an_empty_batch_has_no_tokens(backend):
    assert check(backend, torch.empty(0, 100), row_params(0, top_p=0.9)).shape == (0,)


@pytest.mark.parametrize(
    "settings",
    [{"temperature": 0.8}, {"top_p": 0.7}, {"top_k": 9, "top_p": 0.9}, {"min_p": 0.2}],
    ids=str,
)
def test_random_seeds_draw_the_filtered_softmax(backend, settings):
    if backend.interpreted:
        pytest.skip("too few draws for a chi-square test; the tokens match the reference instead")
    draws, row = 50_000, torch.randn(1, 100).bfloat16()
    one = row_params(1, **settings)
    probs = fused_reference.apply_filters(row.float() / one.temperature[one.slots], one).softmax(-1)

    params = to_device(row_params(draws, **settings), backend.device)
    tokens, _ = backend.kernels.fused_sample(row.repeat(draws, 1).to(backend.device), params)
    observed, expected = tokens.cpu().bincount(minlength=100), draws * probs[0].double()
    kept = expected > 0
    assert observed[~kept].sum() == 0
    chi_square = ((observed - expected)[kept] ** 2 / expected[kept]).sum()
    assert torch.special.gammaincc((kept.sum().double() - 1) / 2, chi_square / 2) > 0.001


@functools.cache
def stock_draws():
    from scripts.harness.stock_kernels import stock_sample

    on_gpu = torch.cuda.is_available()
    rows, vocab = (256, 50_257) if on_gpu else (10, 1500)
    logits, params = random_logits(rows, vocab, torch.bfloat16), mixed_params(rows, vocab)
    # Near the largest scaled logits that vLLM's limits allow a real model, where it still is sound.
    logits[0] = logits[0].clamp(max=logits[0].median()) - logits[0].median() - 600
    params.temperature[params.slots[0]] = 0.01
    device = "cuda" if on_gpu else "cpu"
    return logits, params, stock_sample(logits.to(device), to_device(params, device)).tolist()


@pytest.mark.slow
def test_tokens_are_those_of_stock_vllm(backend):
    logits, params, stock_tokens = stock_draws()
    assert check(backend, logits, params).tolist() == stock_tokens
