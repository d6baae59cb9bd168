"""`sample` and `sanitize_probs` on a GPU, or on the same path under Triton's interpreter."""

import sys

import pytest
import torch

from tests.library.host_waits import BLOCKING_COPY, waits_and_sorts
from tests.sampling.backends import LAYOUTS, bits, faulty_logits, lay_out, random_logits
from tests.sampling.test_gpu_self_check import FUSED_FAULTS, failing_launch
from tests.support.gpu_path import DEVICE, HAS_GPU, gpu_path, launches
from vllm_safe_sampler import Verdict, sample, sanitize_probs
from vllm_safe_sampler.library.gpu_sampling import checked_backend
from vllm_safe_sampler.sampling import fused_reference, gpu, kernels

pytestmark = pytest.mark.slow

HEALTHY, DAMAGED, EMPTY, DEAD = Verdict
ROWS, VOCAB_SIZE = 5, 500
FUSED_STEP = ["summarize_kernel", "_choose_kernel"]
PER_ROW = {
    "temperature": [0, 0.7, 1, 2, 1e-60],
    "top_k": [-1, 0, 5, 2**40, 3],
    "top_p": [1, 0.5, 1, 0.9, 1],
    "min_p": [0, 0, 0.1, 0.01, 0],
    "seed": [1, -(2**63), 2**63 - 1, 4, 5],
}
SCALARS = {"temperature": 0.8, "top_k": 50, "top_p": 0.9, "min_p": 0.01, "seed": 7}


def on_device(values):
    dtype = torch.float64 if torch.tensor(values).is_floating_point() else torch.int64
    return torch.tensor(values, dtype=dtype, device=DEVICE)


KINDS = {
    "defaults": lambda: {},
    "scalars": lambda: SCALARS,
    "lists": lambda: PER_ROW,
    "tensors": lambda: {name: on_device(values) for name, values in PER_ROW.items()},
    "scalar tensors": lambda: {name: on_device(value) for name, value in SCALARS.items()},
    "a generator": lambda: {"top_p": 0.9, "seed": torch.Generator().manual_seed(3)},
}
every_kind = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)


@pytest.fixture
def logits():
    """Healthy, damaged three times, and dead. The first call for such logits has been made."""
    torch.manual_seed(0)
    logits = faulty_logits(VOCAB_SIZE, torch.bfloat16)[:ROWS].to(DEVICE)
    on_gpu(logits[:1])
    return logits


def on_gpu(logits, **params):
    torch.manual_seed(1)
    with gpu_path():
        return sample(logits, **params)


def assert_as_on_the_cpu(actual, logits, **params):
    torch.manual_seed(1)
    tokens, verdicts = sample(logits.cpu(), **params)
    assert actual[1].tolist() == verdicts.tolist()
    assert actual[0].cpu()[verdicts < EMPTY].tolist() == tokens[verdicts < EMPTY].tolist()
    assert set(actual[0].tolist()) <= set(range(logits.shape[1]))


def test_the_watch_sees_each_way_to_wait_or_sort():
    row = torch.ones(3)
    with waits_and_sorts() as found:
        row.tolist(), bool(row[0]), row.nonzero(), row.sort(), row.to(torch.device(DEVICE))
    assert found == ["tolist", "_local_scalar_dense", "nonzero", "sort", BLOCKING_COPY]


@every_kind
def test_a_call_is_one_fused_step_that_neither_waits_nor_sorts(logits, kind):
    params = kind()
    with waits_and_sorts() as found, launches() as launched:
        actual = on_gpu(logits, **params)
    assert (found, launched) == ([], FUSED_STEP)
    assert actual[1].tolist() == [HEALTHY, DAMAGED, DAMAGED, DAMAGED, DEAD]
    assert_as_on_the_cpu(actual, logits, **kind())


@pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
@every_kind
def test_cuda_sees_no_wait_on_a_side_stream(logits, kind):
    calls = [kind() for _ in range(50)]
    own_generator = torch.Generator(DEVICE)
    torch.cuda.synchronize()
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.cuda.stream(torch.cuda.Stream()):
            results = [on_gpu(logits, **params) for params in calls]
            sample(logits, seed=own_generator), sanitize_probs(logits.softmax(dim=-1))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    for actual in results:
        assert_as_on_the_cpu(actual, logits, **kind())


@pytest.mark.parametrize("layout", LAYOUTS)
def test_logits_of_any_layout_are_left_alone(logits, layout):
    view, whole = lay_out(logits, layout, DEVICE)
    before = bits(whole).clone()
    assert_as_on_the_cpu(on_gpu(view, temperature=0), logits, temperature=0)
    assert torch.equal(bits(whole), before)


def test_an_expanded_row_and_no_rows_are_taken(logits):
    expanded = logits[1].expand(3, -1)
    assert_as_on_the_cpu(on_gpu(expanded, seed=1), expanded, seed=1)
    assert [result.shape for result in on_gpu(logits[:0], top_k=[])] == [(0,), (0,)]


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("temperature", 0.5, [-1, torch.nan, torch.inf, 1e39]),
        ("top_k", 2, [-2, -(2**40), -5, -3]),
        ("top_p", 0.5, [0, 1.5, torch.nan, -1]),
        ("min_p", 0.5, [-0.1, 2, torch.nan, 3]),
    ],
)
def test_a_value_out_of_range_on_the_device_empties_only_its_row(logits, name, good, bad):
    tokens, verdicts = on_gpu(logits, **{name: on_device([good, *bad])})
    assert verdicts.tolist() == [HEALTHY, EMPTY, EMPTY, EMPTY, DEAD]
    assert tokens[0] == on_gpu(logits, **{name: good})[0][0]
    assert set(tokens.tolist()) <= set(range(VOCAB_SIZE))


@pytest.mark.parametrize(
    ("name", "value", "error", "message"),
    [
        ("top_k", torch.ones(ROWS), TypeError, "an integer.* got a tensor of torch.float32"),
        ("seed", torch.tensor(0.5), TypeError, "a signed 64-bit integer"),
        ("top_p", torch.tensor(True), TypeError, "a number .* torch.bool"),
        ("top_p", torch.tensor(1j), TypeError, "a number .* torch.complex64"),
        ("min_p", torch.ones(2), ValueError, r"a scalar or .* 5 rows; got shape \[2\]"),
        ("top_p", [1, 1, 1, 0, 1], ValueError, "a number above 0.* got 0 for row 3"),
        ("temperature", -1, ValueError, "a finite number"),
    ],
)
def test_what_shows_without_a_wait_is_still_an_error(logits, name, value, error, message):
    value = value.to(DEVICE) if isinstance(value, torch.Tensor) else value
    with pytest.raises(error, match=f"^{name} must be {message}"):
        on_gpu(logits, **{name: value})


@pytest.fixture
def unchecked(request):
    """Logits of a size that no other test has, whose self-check is forgotten afterwards."""
    request.addfinalizer(checked_backend.cache_clear)
    return random_logits(ROWS, 300).to(DEVICE)


@pytest.mark.parametrize(
    "broken", [FUSED_FAULTS["no top-p"], failing_launch], ids=["wrong", "cannot launch"]
)
def test_plain_torch_takes_over_from_a_kernel_that_fails(unchecked, broken, monkeypatch, caplog):
    monkeypatch.setattr(gpu, "fused_sample", broken)
    for _ in range(2):
        assert_as_on_the_cpu(on_gpu(unchecked, top_p=0.1), unchecked, top_p=0.1)
    assert caplog.text.count("failed its self-check") == 1
    assert "using slower plain torch" in caplog.text


def test_plain_torch_takes_over_without_triton(unchecked, monkeypatch, request, caplog):
    monkeypatch.setitem(sys.modules, gpu.__name__, None)
    kernels._load.cache_clear()
    request.addfinalizer(kernels._load.cache_clear)
    assert_as_on_the_cpu(on_gpu(unchecked, **SCALARS), unchecked, **SCALARS)
    assert "the GPU kernels cannot be loaded" in caplog.text


@pytest.mark.parametrize("vocab_size", [1, 2, 3])
def test_the_self_check_takes_the_smallest_vocabularies(unchecked, vocab_size, monkeypatch):
    monkeypatch.setattr(gpu, "fused_sample", fused_reference.fused_sample)
    assert checked_backend(unchecked.device, unchecked.dtype, vocab_size) is gpu


def test_sanitize_probs_neither_waits_nor_sorts():
    probs = torch.tensor([[0.5, 0.5], [torch.nan, 1], [0, 0]], device=DEVICE)
    with gpu_path(), waits_and_sorts() as found, launches() as launched:
        _, verdicts = sanitize_probs(probs)
    assert (found, launched) == ([], ["_guard_kernel"])
    assert verdicts.tolist() == [HEALTHY, DAMAGED, DEAD]
