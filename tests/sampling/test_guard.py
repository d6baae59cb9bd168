"""Both guards against the reference, and the reference against the contract."""

import pytest
import torch

from tests.sampling.backends import DTYPES, LAYOUTS, bits, faulty_logits, lay_out
from vllm_safe_sampler.contract.verdict import Verdict
from vllm_safe_sampler.sampling import reference

NAN, INF = torch.nan, torch.inf


def check_guard(backend, logits, layout="dense", flat_is_dead=False):
    expected, expected_whole = lay_out(logits, layout, "cpu")
    actual, actual_whole = lay_out(logits, layout, backend.device)
    verdicts = backend.kernels.guard(actual, flat_is_dead)
    assert verdicts.dtype == torch.int32
    assert verdicts.tolist() == reference.guard(expected, flat_is_dead).tolist()
    assert torch.equal(bits(actual_whole), bits(expected_whole))


def check_recheck(backend, logits, verdicts, masked, layout="dense"):
    expected, expected_verdicts = logits.clone(), verdicts.clone()
    reference.recheck(expected, expected_verdicts, masked)
    actual, _ = lay_out(logits, layout, backend.device)
    verdicts = verdicts.to(backend.device, copy=True)
    backend.kernels.recheck(actual, verdicts, masked.to(backend.device))
    assert verdicts.tolist() == expected_verdicts.tolist()
    torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("row", "verdict", "repaired"),
    [
        ([1, -INF, 2], Verdict.HEALTHY, [1, -INF, 2]),
        ([1, NAN, 2], Verdict.DAMAGED, [1, -INF, 2]),
        ([NAN, NAN, 2], Verdict.DEAD, [0, 0, 0]),
        ([1, INF, 2], Verdict.DEAD, [0, 0, 0]),
        ([-INF, -INF, -INF], Verdict.DEAD, [0, 0, 0]),
        ([-INF, NAN, -INF], Verdict.DEAD, [0, 0, 0]),
    ],
)
def test_guard_follows_the_contract(backend, row, verdict, repaired):
    logits = torch.tensor([row], device=backend.device)
    assert backend.kernels.guard(logits).tolist() == [verdict]
    assert logits.tolist() == [repaired]


@pytest.mark.parametrize(
    ("row", "before", "after"),
    [
        ([1, INF, 2], Verdict.HEALTHY, Verdict.HEALTHY),
        ([1, NAN, 2], Verdict.HEALTHY, Verdict.DAMAGED),
        ([-INF, -INF, -INF], Verdict.HEALTHY, Verdict.EMPTY),
        ([-INF, -INF, -INF], Verdict.DAMAGED, Verdict.DEAD),
        ([-INF, INF, -INF], Verdict.DEAD, Verdict.DEAD),
    ],
)
def test_recheck_follows_the_contract(backend, row, before, after):
    logits = torch.tensor([row], device=backend.device)
    verdicts = torch.tensor([before], dtype=torch.int32, device=backend.device)
    backend.kernels.recheck(logits, verdicts, torch.tensor([True], device=backend.device))
    assert verdicts.tolist() == [after]


@pytest.mark.parametrize("layout", LAYOUTS[1:3])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_recheck_leaves_only_the_forced_tokens(backend, dtype, layout):
    rows = torch.tensor([[1, INF, -INF, INF], [NAN, 1, INF, 2], [1, INF, 2, 3]], dtype=dtype)
    logits, _ = lay_out(rows, layout, backend.device)
    verdicts = torch.zeros(3, dtype=torch.int32, device=backend.device)
    backend.kernels.recheck(logits, verdicts, torch.tensor([True, True, False]).to(backend.device))
    assert logits.tolist() == [[-INF, 0, -INF, 0], [-INF, -INF, 0, -INF], [1, INF, 2, 3]]
    assert verdicts.tolist() == [Verdict.HEALTHY, Verdict.DAMAGED, Verdict.HEALTHY]


@pytest.mark.parametrize("keep_finite", [False, True])
def test_recheck_recentres_only_huge_rows(backend, keep_finite):
    huge = [[1e9, 1e9 - 64, 0], [-1e9 - 64, -INF, -1e9]]
    rows = [*huge, [65536, 1, -1e9], [1, 2, INF]]
    logits = torch.tensor(rows, device=backend.device)
    verdicts = torch.zeros(4, dtype=torch.int32, device=backend.device)
    backend.kernels.recheck(logits, verdicts, verdicts == 0, keep_finite)
    expected = huge if keep_finite else [[0, -64, -1e9], [-64, -INF, 0]]
    assert logits.tolist() == [*expected, [65536, 1, -1e9], [-INF, -INF, 0]]
    assert not verdicts.any()


def test_recentred_bfloat16_is_rounded_as_in_the_reference(backend):
    if backend.interpreted:
        pytest.skip("the interpreter truncates to bfloat16, where a GPU rounds")
    logits = (1e6 * torch.randn(8, 1001)).bfloat16()
    check_recheck(backend, logits, torch.zeros(8, dtype=torch.int32), torch.ones(8).bool())


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_guard_matches_the_reference_at_any_vocabulary_size(backend, dtype):
    for vocab in backend.size([1, 2, 63, 64, 65, 199, 200, 4096, 4097, 50_257], [1, 200, 4097]):
        check_guard(backend, faulty_logits(vocab, dtype))


@pytest.mark.slow
@pytest.mark.parametrize("vocab", [262_143, 262_144])
def test_guard_matches_the_reference_at_the_largest_vocabularies(backend, vocab):
    for dtype in backend.size(DTYPES, DTYPES[:1]):
        check_guard(backend, faulty_logits(vocab, dtype)[backend.size(slice(None), slice(3, 5))])


@pytest.mark.parametrize("layout", LAYOUTS[1:])
def test_views_are_repaired_in_place_and_their_surroundings_ignored(backend, layout):
    for dtype in backend.size(DTYPES, DTYPES[:1]):
        logits = faulty_logits(333, dtype)
        check_guard(backend, logits, layout)
        healthy = torch.zeros(len(logits), dtype=torch.int32)
        check_recheck(backend, logits, healthy, torch.rand(len(logits)) < 0.7, layout)


@pytest.mark.parametrize("before", Verdict)
def test_recheck_matches_the_reference(backend, before):
    for dtype in backend.size(DTYPES, DTYPES[-1:]):
        logits = faulty_logits(1001, dtype)
        verdicts = torch.full((len(logits),), before, dtype=torch.int32)
        masked = torch.rand(len(logits)) < 0.5
        check_recheck(backend, logits, verdicts, masked)
        check_recheck(backend, logits, verdicts, ~masked)


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_every_16_bit_pattern_gets_its_verdict(backend, dtype):
    patterns = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    check_guard(backend, patterns[patterns.isfinite()][None])
    patterns = patterns[:: backend.size(1, 2039)]
    check_guard(backend, torch.stack([patterns, torch.ones_like(patterns)], dim=1))


def test_an_empty_batch_has_no_verdicts(backend):
    logits = torch.empty(0, 100, device=backend.device)
    verdicts = backend.kernels.guard(logits)
    backend.kernels.recheck(logits, verdicts, verdicts.bool())
    assert (verdicts.shape, verdicts.dtype) == ((0,), torch.int32)


def test_inference_tensors_are_repaired(backend):
    with torch.inference_mode():
        for layout in LAYOUTS:
            check_guard(backend, faulty_logits(70, torch.bfloat16)[:3], layout)
