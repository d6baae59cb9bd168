"""A row in which every token has the same logit is dead in an engine, and healthy elsewhere."""

import pytest
import torch

from tests.sampling.backends import (
    DTYPES,
    LAYOUTS,
    faulty_logits,
    mixed_params,
    row_params,
    to_device,
)
from tests.sampling.test_fused import check
from tests.sampling.test_guard import check_guard
from vllm_safe_sampler.contract.verdict import Verdict, max_repairable_nans
from vllm_safe_sampler.sampling import kernels, plain_torch

HEALTHY, DAMAGED, _, DEAD = Verdict
NAN, INF = torch.nan, torch.inf

# Name: a row of 300, of which 3 are "a few"; its verdict in an engine; and elsewhere.
ROWS = {
    "zeros of both signs": ([0.0, -0.0] * 150, DEAD, HEALTHY),
    "another constant": ([-2.5] * 300, DEAD, HEALTHY),
    "padding that the model bans": ([0] * 200 + [-INF] * 100, DEAD, HEALTHY),
    "a few NaN": ([NAN] * 3 + [0] * 297, DEAD, DAMAGED),
    "more than a few candidates": ([-INF] * 296 + [1] * 4, DEAD, HEALTHY),
    "a tie of a few candidates": ([-INF] * 297 + [1] * 3, HEALTHY, HEALTHY),
    "one higher": ([0] * 299 + [1e-30], HEALTHY, HEALTHY),
    "one lower": ([0] * 299 + [-1e-30], HEALTHY, HEALTHY),
    "one lower beside NaN": ([0] * 298 + [NAN, -1], DAMAGED, DAMAGED),
}


def nearly_flat_logits(rows, vocab, dtype):
    """Constant rows. Each may get bans, NaN and one neighbouring value, in random places."""
    few = max_repairable_nans(vocab)
    levels = torch.tensor([0.0, 0.0, 1.5, -100.0, torch.finfo(dtype).min], dtype=dtype)
    logits = levels[torch.randint(len(levels), (rows, 1))].repeat(1, vocab)
    logits[(logits == 0) & (torch.rand(rows, vocab) < 0.5)] = -0.0

    def one_of(*choices):
        return choices[torch.randint(len(choices), ())]

    for row in logits:
        places = one_of(torch.randperm(vocab), torch.arange(vocab), torch.arange(vocab).flip(0))
        row[places[one_of(vocab, vocab, vocab // 2, few + 1, few) :]] = -INF
        row[torch.randperm(vocab)[: one_of(0, 0, 1, few)]] = NAN
        odd = places[one_of(0, torch.randint(vocab, ()))]
        row[odd] = one_of(row[odd], row[odd], row[odd] * 1.01 + 0.01, row[odd] * 1.01 - 0.01)
    return logits


@pytest.mark.parametrize("flat_is_dead", [True, False])
def test_flat_rows_follow_the_contract(backend, flat_is_dead):
    rows, in_an_engine, elsewhere = zip(*ROWS.values(), strict=True)
    expected = dict(zip(ROWS, in_an_engine if flat_is_dead else elsewhere, strict=True))
    options = {"flat_is_dead": True} if flat_is_dead else {}
    logits = torch.tensor(rows, device=backend.device)
    params = to_device(row_params(len(rows), temperature=0), backend.device)
    for module in backend.kernels, kernels, plain_torch:
        _, fused = module.fused_sample(logits.clone(), params, **options)
        for verdicts in fused, module.guard(logits.clone(), **options):
            assert dict(zip(ROWS, verdicts.tolist(), strict=True)) == expected


def test_a_vocabulary_of_one_token_is_never_flat(backend):
    for vocab, verdict in (1, HEALTHY), (2, DEAD):
        logits = torch.zeros(1, vocab, device=backend.device)
        assert backend.kernels.guard(logits, flat_is_dead=True).tolist() == [verdict]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_nearly_flat_rows_match_the_reference(backend, dtype):
    vocabs = backend.size([1, 2, 63, 64, 65, 200, 4096, 4097], [200])
    for vocab, layout in zip(vocabs, LAYOUTS[1:] * 3, strict=False):
        logits = nearly_flat_logits(backend.size(100, 6), vocab, dtype)
        check_guard(backend, logits, layout, flat_is_dead=True)
        check(backend, logits, mixed_params(*logits.shape), layout, flat_is_dead=True)


def test_other_faults_keep_their_verdicts(backend):
    check_guard(backend, faulty_logits(333, torch.bfloat16), flat_is_dead=True)


def test_one_lower_logit_anywhere_in_a_long_row_saves_it(backend):
    vocab = 2 * 8192 + 100  # Every block, group and column of it has its maximum at 0.
    places = backend.size([0, 63, 64, 4095, 4096, 8192, vocab - 1], [vocab - 1])
    logits = torch.zeros(len(places) + 1, vocab, dtype=torch.float16, device=backend.device)
    logits[range(len(places)), places] = -(2.0**-24)
    params = to_device(row_params(len(logits), temperature=0), backend.device)
    _, fused = backend.kernels.fused_sample(logits.clone(), params, flat_is_dead=True)
    for verdicts in fused, backend.kernels.guard(logits, flat_is_dead=True):
        assert verdicts.tolist() == [HEALTHY] * len(places) + [DEAD]


def test_a_row_that_was_made_flat_after_the_guard_is_sampled(backend):
    logits = torch.zeros(2, 300, device=backend.device)
    verdicts = torch.zeros(2, dtype=torch.int32, device=backend.device)
    backend.kernels.recheck(logits, verdicts, verdicts == 0)
    params = row_params(2)
    expected, _ = plain_torch.fused_sample(logits.cpu(), params)
    tokens, verdicts = backend.kernels.fused_sample(
        logits, to_device(params, backend.device), verdicts, flat_is_dead=True
    )
    assert (tokens.tolist(), verdicts.tolist()) == (expected.tolist(), [HEALTHY] * 2)
