"""What is particular to the Triton kernels. test_guard and test_fused hold the rest."""

import pytest
import torch
import triton
import triton.language as tl

from scripts.harness.stock_kernels import stock_sample
from tests.sampling.backends import (
    faulty_logits,
    load_backend,
    mixed_params,
    random_logits,
    row_params,
    to_device,
)
from tests.sampling.test_fused import check
from tests.sampling.test_guard import check_guard
from vllm_safe_sampler.contract.verdict import Verdict
from vllm_safe_sampler.sampling import fused_reference, gpu
from vllm_safe_sampler.sampling.gpu import draw
from vllm_safe_sampler.sampling.gpu.constants import GROUP, TILE
from vllm_safe_sampler.sampling.gpu.fused import MAX_VOCAB_SIZE
from vllm_safe_sampler.sampling.gpu.noise import gumbel, gumbel_bound

pytestmark = pytest.mark.slow

TILE_TOKENS = TILE.value * GROUP.value
THREE_TILES = 2 * TILE_TOKENS + 100  # The fourth tile of such a row's summary is never written.


@pytest.fixture
def backend():
    torch.manual_seed(0)
    return load_backend("gpu")


@pytest.fixture
def stale_memory():
    """Makes torch fill uninitialized floats with NaN."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


def test_faults_add_up_across_the_programs_of_a_row(backend, stale_memory):
    logits = faulty_logits(THREE_TILES, torch.bfloat16)[3:10]
    check(backend, logits, row_params(len(logits), temperature=0.8, top_p=0.9))
    check_guard(backend, logits.float())


@pytest.mark.parametrize(
    "settings",
    [{"temperature": 0}, {"top_k": 2}, {"top_p": 0.3}, {"top_k": 4, "top_p": 0.6}],
    ids=str,
)
def test_ties_across_the_programs_of_a_row_go_to_the_lowest_id(backend, settings):
    tied = [TILE_TOKENS - 1, TILE_TOKENS, TILE_TOKENS + 1, 2 * TILE_TOKENS, THREE_TILES - 1]
    logits = torch.full((backend.size(200, 2), THREE_TILES), -30.0)
    logits[:, tied] = 2.0
    tokens = check(backend, logits, row_params(len(logits), **settings))
    assert set(tokens.tolist()) <= set(tied[:3])


@pytest.mark.parametrize("top_p", [None, 0.8])
def test_top_k_is_exact_when_the_best_tokens_share_groups(backend, top_p):
    logits = torch.randn(backend.size(200, 2), THREE_TILES).sort(descending=True).values
    check(backend, logits, row_params(len(logits), top_k=20, top_p=top_p))


def test_rows_beyond_32_bit_offsets(backend):
    # Only the pages that hold the rows are ever touched.
    memory = torch.empty(2**31 + 1000, dtype=torch.float16, device=backend.device)
    for strides in [(2**30, 1), (1, 2**30)]:
        logits = memory.as_strided((3, 3), strides).copy_(torch.eye(3))
        logits[2, 0] = logits[0, 2] = torch.nan
        assert gpu.guard(logits).tolist() == [Verdict.DAMAGED, Verdict.HEALTHY, Verdict.DAMAGED]
        greedy = to_device(row_params(3, temperature=0), backend.device)
        assert gpu.fused_sample(logits, greedy)[0].tolist() == [0, 1, 2]


def test_a_vocabulary_beyond_the_limit_is_refused():
    with pytest.raises(ValueError, match="1 to 1,048,576 logits, not 1,048,577"):
        gpu.fused_sample(torch.empty(1, MAX_VOCAB_SIZE + 1), row_params(1))


def test_nonsense_parameters_neither_hang_nor_give_an_invalid_id(backend):
    params = row_params(
        8,
        temperature=[torch.nan, torch.inf, -1, 1, 1, 1, 1, 1],
        top_k=[5, 5, 5, 0, -1, 5, 999, 5],
        top_p=[0.5, 0.5, 0.5, 0.5, 1, torch.nan, -1, 0.5],
        min_p=[0, 0, 0, 0, 2, 0, -1, torch.nan],
    )
    logits = random_logits(8, 300).to(backend.device)
    logits[:, ::2] = -torch.inf
    tokens, _ = gpu.fused_sample(logits, to_device(params, backend.device))
    assert all(token in range(1, 300, 2) for token in tokens.tolist())


@pytest.mark.parametrize("settings", [{}, {"top_k": 50}, {"min_p": 0.05}], ids=str)
def test_the_second_launch_skips_most_of_a_row(backend, monkeypatch, settings):
    if not backend.interpreted:
        pytest.skip("only the interpreter can count reads")
    groups_read, read_groups = [], draw._read_groups

    def counted(row, groups, wanted):
        groups_read.append(wanted.handle.data.sum())
        return read_groups(row, groups, wanted)

    monkeypatch.setattr(draw, "_read_groups", counted)
    logits = 3 * torch.randn(1, 65_536)
    check(backend, logits, row_params(1, temperature=0.8, **settings))
    assert 0 < sum(groups_read) * GROUP.value < logits.numel() / 5


@triton.jit
def noise_kernel(hashes_ptr, noise_ptr, bounds_ptr, SIZE: tl.constexpr):
    places = tl.arange(0, SIZE)
    hashes = tl.load(hashes_ptr + places).to(tl.uint32)
    tl.store(noise_ptr + places, gumbel(hashes))
    tl.store(bounds_ptr + places, gumbel_bound(hashes))


def test_the_cheap_bound_holds_for_every_size_of_hash_and_is_tight_for_winners(backend):
    steps = torch.arange(2048, dtype=torch.float64) / 64  # Includes each power of two.
    hashes = torch.cat([steps.exp2().long(), steps.exp2().long() - 1]).to(backend.device)
    hashes[-1] = 2**32 - 1
    noise, bounds = torch.empty(2, len(hashes), device=backend.device)
    noise_kernel[(1,)](hashes, noise, bounds, len(hashes))
    assert (bounds - noise).min() > -5e-5  # Half of the search's margin.
    assert (bounds - noise)[(noise > 4) & (hashes > 100)].max() < 0.1


def test_rounding_changes_under_1_in_100_000_of_stock_tokens(backend):
    rows, vocab = backend.size((1024, 32_000), (2, TILE_TOKENS + 64))
    steps, changed = backend.size(1000, 1), 0
    for step in range(steps):
        if step % 100 == 0:
            logits = random_logits(rows, vocab, torch.bfloat16).to(backend.device)
        params = to_device(mixed_params(rows, vocab), backend.device)
        changed += int((gpu.fused_sample(logits, params)[0] != stock_sample(logits, params)).sum())
    print(f"{changed} of {rows * steps:,} tokens differ from stock vLLM's")
    assert changed < rows * steps / 100_000


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_side_stream_never_waits_and_always_gets_the_same_answer(backend):
    faulty = faulty_logits(151_936, torch.bfloat16).repeat(16, 1).cuda()
    params = to_device(mixed_params(*faulty.shape), "cuda")
    expected_tokens, expected_verdicts = fused_reference.fused_sample(faulty.clone(), params)
    usable = expected_verdicts < Verdict.EMPTY
    gpu.guard(faulty.clone()), gpu.fused_sample(faulty.clone(), params)  # Compiles.
    torch.cuda.synchronize()

    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.cuda.stream(torch.cuda.Stream()):
            results = [
                (gpu.guard(faulty.clone()), *gpu.fused_sample(faulty.clone(), params))
                for _ in range(200)
            ]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    for guarded, tokens, verdicts in results:
        assert torch.equal(guarded, expected_verdicts) and torch.equal(verdicts, expected_verdicts)
        assert torch.equal(tokens[usable], expected_tokens[usable])
