"""The self-check passes the real kernels and rounding, and catches every kind of fault."""

import pytest
import torch

from tests.sampling.backends import DTYPES, load_backend
from vllm_safe_sampler.sampling import fused_reference, gpu, reference
from vllm_safe_sampler.sampling.self_check import fused_agrees, guard_agrees

CPU = torch.device("cpu")
PROBE = CPU, torch.bfloat16, 2003


@pytest.mark.slow
def test_the_kernels_pass_and_no_global_generator_moves():
    backend = load_backend("gpu")
    device = torch.device(backend.device)
    generator = (torch.cuda if device.type == "cuda" else torch).get_rng_state
    before = torch.get_rng_state(), generator()
    for dtype in backend.size(DTYPES, DTYPES[:1]):
        for vocab_size in backend.size([32_000, 50_257, 151_936, 262_144], [203]):
            assert guard_agrees(device, dtype, vocab_size)
            assert fused_agrees(device, dtype, vocab_size)
    assert all(map(torch.equal, before, (torch.get_rng_state(), generator())))


def with_params(change):
    return lambda logits, params, *rest: fused_reference.fused_sample(
        logits, params._replace(**change(params)), *rest
    )


def with_result(change):
    return lambda logits, params, *rest: change(
        logits, params, *fused_reference.fused_sample(logits, params, *rest)
    )


def highest_greedy_id(logits, params, tokens, verdicts):
    highest = logits.shape[-1] - 1 - logits.flip(-1).argmax(-1)
    return torch.where(params.temperature[params.slots] == 0, highest, tokens), verdicts


def failing_launch(*_):
    raise RuntimeError("out of resource: shared memory")


FUSED_FAULTS = {
    "no top-k": with_params(lambda _: {"top_k": None}),
    "no top-p": with_params(lambda _: {"top_p": None}),
    "no min-p": with_params(lambda _: {"min_p": None}),
    "top-k off by one": with_params(
        lambda p: {"top_k": p.top_k if p.top_k is None else p.top_k + 1}
    ),
    "no temperature": with_params(lambda p: {"temperature": p.temperature.sign()}),
    "half of the seed": with_params(lambda p: {"seeds": p.seeds & 0xFFFFFFFF}),
    "ties go to the highest id": with_result(highest_greedy_id),
    "invalid id when dead": with_result(lambda _, __, t, v: (t.masked_fill(v == 3, -1), v)),
    "damage unreported": with_result(lambda _, __, t, v: (t, v.masked_fill(v == 1, 0))),
    "no repair": lambda logits, *rest: fused_reference.fused_sample(logits.clone(), *rest),
    "given verdicts ignored": lambda x, p, _, *flat: fused_reference.fused_sample(
        x, p, None, *flat
    ),
    "flat rows pass": lambda x, p, verdicts, *_: fused_reference.fused_sample(x, p, verdicts),
}


@pytest.mark.parametrize("fault", FUSED_FAULTS)
def test_a_faulty_fused_kernel_is_caught(fault, monkeypatch, caplog):
    monkeypatch.setattr(gpu, "fused_sample", FUSED_FAULTS[fault])
    assert not fused_agrees(*PROBE)
    assert "AssertionError: Wrong " in caplog.text


def test_rounding_at_the_edge_of_the_nucleus_is_no_fault(monkeypatch):
    changed = []

    def rounded_up(logits, params, *rest):
        exact, verdicts = fused_reference.fused_sample(logits, params, *rest)
        if params.top_p is not None:
            params = params._replace(top_p=params.top_p + 1e-6)
        tokens, _ = fused_reference.fused_sample(logits, params, verdicts)
        changed.append((tokens != exact).any())
        return tokens, verdicts

    monkeypatch.setattr(gpu, "fused_sample", rounded_up)
    # In rows this short, the edge often falls exactly between two equal logits.
    assert all(fused_agrees(CPU, torch.bfloat16, vocab_size) for vocab_size in (5, 10, 20, 30, 40))
    assert any(changed)


GUARD_FAULTS = {
    "no repair": ("guard", lambda x, flat: reference.guard(x.clone(), flat)),
    "flat rows pass": ("guard", lambda x, _: reference.guard(x)),
    "flat rows always die": ("guard", lambda x, _: reference.guard(x, True)),
    "last token unread": ("guard", lambda x, flat: reference.guard(x[:, :-1], flat)),
    "padding read": (
        "guard",
        lambda x, flat: reference.guard(x.as_strided((len(x), 2004), x.stride()), flat),
    ),
    "no recheck": ("recheck", lambda *_: None),
    "mask ignored": ("recheck", lambda x, v, m, keep: reference.recheck(x, v, m | True, keep)),
    "huge rows left": ("recheck", lambda x, v, m, _: reference.recheck(x, v, m, keep_finite=True)),
    "verdicts cleared": ("recheck", lambda x, v, *rest: reference.recheck(x, v.zero_(), *rest)),
}


@pytest.mark.parametrize("fault", GUARD_FAULTS)
def test_a_faulty_guard_is_caught(fault, monkeypatch, caplog):
    monkeypatch.setattr(gpu, "guard", reference.guard)
    monkeypatch.setattr(gpu, "recheck", reference.recheck)
    assert guard_agrees(*PROBE)
    monkeypatch.setattr(gpu, *GUARD_FAULTS[fault])
    assert not guard_agrees(*PROBE)
    assert "AssertionError: Wrong " in caplog.text


@pytest.mark.parametrize(
    ("kernel", "agrees"), [("guard", guard_agrees), ("fused_sample", fused_agrees)]
)
def test_a_failed_launch_is_logged_as_disagreement(kernel, agrees, monkeypatch, caplog):
    monkeypatch.setattr(gpu, kernel, failing_launch)
    assert not agrees(*PROBE)
    assert "out of resource: shared memory" in caplog.text
