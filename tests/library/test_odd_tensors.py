"""Tensors that are not plain memory, and callers that torch traces. A miss here is a segfault."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.flop_counter import FlopCounterMode

from vllm_safe_sampler import RepairedRowsWarning, Verdict, safe_multinomial, sample, sanitize_probs
from vllm_safe_sampler.sampling import kernels

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

# As logits and as probabilities: token 2 is the best or the only one, and the last row is damaged.
ROWS = torch.tensor([[0, 0, 1, 0], [0, torch.nan, 1, 0]])
VERDICTS = [Verdict.HEALTHY, Verdict.DAMAGED]
REPAIRED = [[0, 0, 1, 0]] * 2


class Tagged(torch.Tensor):
    pass


def distributed(tensor):
    from torch.distributed.tensor import DeviceMesh, DTensor

    # With no process group: an engine in this process may own the default one.
    return DTensor.from_local(tensor, DeviceMesh("cpu", [0], _init_backend=False, _rank=0))


def with_storage(tensor, num_bytes):
    view = torch.stack([tensor, tensor])[1]
    view.untyped_storage().resize_(num_bytes)
    return view


def escaped_from_vmap(tensor):
    escaped = []
    torch.vmap(lambda inner: escaped.append(inner) or inner)(tensor[None])
    return escaped[0]


REFUSED = {
    "DTensor": distributed,
    "fake": lambda tensor: FakeTensorMode().from_tensor(tensor),
    "wrapper": lambda tensor: TwoTensor(tensor, tensor),
    "meta": lambda tensor: tensor.to("meta"),
    "meta view": lambda tensor: torch.stack([tensor, tensor]).to("meta")[1],
    "functional": torch._to_functional_tensor,
    "batched": escaped_from_vmap,
    "sparse": lambda tensor: tensor.to_sparse(),
    "mkldnn": lambda tensor: tensor.to_mkldnn(),
    "nested": lambda tensor: torch.nested.nested_tensor(list(tensor)),
    "freed": lambda tensor: with_storage(tensor, 0),
    "shrunk": lambda tensor: with_storage(tensor, 2 * tensor.nbytes - 1),
}
CONVERTED = {
    "parameter": torch.nn.Parameter,
    "subclass": lambda tensor: tensor.as_subclass(Tagged),
    "negated view": lambda tensor: torch._neg_view(-tensor),
    "imaginary part of a conjugate": lambda tensor: torch.complex(tensor, -tensor).conj().imag,
}


@pytest.mark.parametrize("kind", REFUSED)
def test_a_tensor_without_plain_memory_is_a_type_error(kind):
    # Lambdas, since printing some of these tensors for a traceback would itself crash.
    for name, call in [
        ("logits", lambda: sample(REFUSED[kind](ROWS))),
        ("logits", lambda: kernels.guard(REFUSED[kind](ROWS))),
        ("top_p", lambda: sample(ROWS, top_p=REFUSED[kind](torch.ones(2)))),
        ("top_p", lambda: sample(ROWS, top_p=[REFUSED[kind](torch.ones(1)), 1])),
        ("probabilities", lambda: sanitize_probs(REFUSED[kind](ROWS))),
        ("probabilities", lambda: safe_multinomial(REFUSED[kind](ROWS), 1)),
    ]:
        with pytest.raises(TypeError, match=f"^{name} must"):
            call()


@pytest.mark.parametrize("convert", CONVERTED.values(), ids=CONVERTED)
def test_a_tensor_with_one_clear_meaning_is_converted(convert):
    tokens, verdicts = sample(convert(ROWS), top_p=convert(torch.full((2,), 0.1)))
    assert (tokens.tolist(), verdicts.tolist()) == ([2, 2], VERDICTS)
    assert [result.tolist() for result in sanitize_probs(convert(ROWS))] == [REPAIRED, VERDICTS]
    with pytest.warns(RepairedRowsWarning):
        assert safe_multinomial(convert(ROWS), 1).tolist() == [[2], [2]]


def test_a_lazy_tensor_of_zeros_is_zeros():
    lazy = torch._efficientzerotensor(50, 4)
    assert torch.equal(sample(lazy, seed=1)[0], sample(torch.zeros(50, 4), seed=1)[0])
    assert sanitize_probs(lazy)[1].tolist() == [Verdict.DEAD] * 50


def test_memory_that_cannot_be_repaired_in_place_is_refused():
    verdicts = torch.zeros(2, dtype=torch.int32)
    for logits in (
        ROWS[1].clone().expand(2, 4),
        ROWS.clone().as_strided((2, 4), (2, 1)),
        torch._neg_view(-ROWS),
        torch._efficientzerotensor(2, 4),
    ):
        with pytest.raises(TypeError, match="in place"):
            kernels.guard(logits)
        with pytest.raises(TypeError, match="in place"):
            kernels.recheck(logits, verdicts, verdicts == 0)
    for logits in (ROWS.T.contiguous().T, ROWS.repeat(1, 2)[:, :4], ROWS.as_subclass(Tagged) + 0):
        assert kernels.guard(logits).tolist() == VERDICTS
        assert logits[1, 1] == -torch.inf


def under_fake_mode(call):
    with FakeTensorMode(allow_non_fake_inputs=True):
        call(ROWS)


TRACERS = {
    "vmap": lambda call: torch.vmap(call)(ROWS[None]),
    "functionalize": lambda call: torch.func.functionalize(call)(ROWS),
    "make_fx": lambda call: make_fx(call)(ROWS),
    "fake mode": under_fake_mode,
}


@pytest.mark.parametrize("trace", TRACERS.values(), ids=TRACERS)
def test_calls_that_read_values_refuse_a_tracer(trace):
    with pytest.raises(TypeError, match="sample needs plain tensors"):
        trace(lambda _: sample(ROWS))  # Even its own buffers would have no memory.
    with pytest.raises(TypeError, match="use sanitize_probs"):
        trace(lambda probs: safe_multinomial(probs, 1))


def test_probabilities_are_repaired_under_vmap_and_grad():
    assert [result.tolist() for result in torch.vmap(sanitize_probs)(ROWS)] == [REPAIRED, VERDICTS]
    gradient = torch.func.grad(lambda probs: sanitize_probs(probs)[0].sum())(ROWS)
    assert gradient.tolist() == [[1] * 4, [0] * 4]
    with pytest.warns(RepairedRowsWarning):
        drawn = torch.func.grad(lambda p: p.gather(1, safe_multinomial(p, 1)).sum())(ROWS)
    assert drawn.tolist() == REPAIRED
    with pytest.raises(TypeError, match="sample needs plain tensors"):
        torch.func.grad(lambda logits: logits.gather(1, sample(logits)[0][:, None]).sum())(ROWS)


def test_a_mode_that_only_watches_is_no_obstacle():
    with FlopCounterMode(display=False), torch.device("meta"):
        assert sample(ROWS, 0)[0].tolist() == [2, 2]


@pytest.mark.slow
def test_compiled_callers_get_the_same_repairs():
    def compiled(function, **options):
        return torch.compile(function, backend="aot_eager", **options)

    whole_graph = compiled(sanitize_probs, fullgraph=True)
    assert whole_graph(torch.ones(2, 4))[1].tolist() == [Verdict.HEALTHY] * 2
    assert [result.tolist() for result in whole_graph(ROWS)] == [REPAIRED, VERDICTS]
    for call in (sample, lambda logits, **options: sample(2 * logits, **options)):
        assert [result.tolist() for result in compiled(call)(ROWS, top_k=1)] == [[2, 2], VERDICTS]
    with pytest.warns(RepairedRowsWarning):
        assert compiled(lambda probs: safe_multinomial(probs / 2, 1))(ROWS).tolist() == [[2], [2]]
