"""Faults in the second shard of a head. vLLM's quantised kernels need a GPU, so these are torch."""

from types import SimpleNamespace

import pytest
import torch

from vllm_safe_sampler.check import weights

SHARD, HIDDEN, DTYPE = range(200, 400), 8, torch.float32


class Head(torch.nn.Module):
    org_vocab_size, embedding_dim = SHARD.stop, HIDDEN
    shard_indices = SimpleNamespace(
        org_vocab_start_index=SHARD.start, org_vocab_end_index=SHARD.stop
    )

    def __init__(self, dequantise, **tensors):
        super().__init__()
        for name, tensor in tensors.items():
            self.register_parameter(name, torch.nn.Parameter(tensor, requires_grad=False))
        self.quant_method = SimpleNamespace(apply=lambda head, x: x @ dequantise(head).T)

    def logits(self):
        return self.quant_method.apply(self, torch.ones(1, HIDDEN))[0]


def plain():
    return Head(lambda head: head.weight, weight=torch.rand(len(SHARD), HIDDEN))


def int8(num_scales=200):
    """Its kernel reads the scales in another order than the rows."""
    return Head(
        lambda head: head.weight * head.weight_scale.flip(0),
        weight=torch.ones(len(SHARD), HIDDEN, dtype=torch.int8),
        weight_scale=torch.rand(num_scales, 1),
    )


def repacked():
    copy = torch.rand(len(SHARD), HIDDEN)
    return Head(lambda head: copy, weight=copy.clone())


@pytest.mark.parametrize(
    ("make", "token_id", "expected"),
    [
        (plain, 205, [205]),
        (plain, 5, []),
        (int8, 205, [399]),
        (int8, 5, []),
        (lambda: int8(num_scales=1), 205, []),
        (repacked, 205, []),
    ],
    ids=["plain", "other shard", "int8", "int8, other shard", "one scale", "repacked"],
)
def test_reports_exactly_the_logits_that_it_spoiled_and_undoes_it(make, token_id, expected):
    head = make()
    healthy = head.logits()
    overwrite, spoiled = weights.spoil_few_logits(head, token_id, DTYPE)
    assert spoiled == expected
    assert [SHARD[row] for row in head.logits().isnan().nonzero()] == expected
    overwrite.undo()
    assert torch.equal(head.logits(), healthy)


@pytest.mark.parametrize(("make", "expected"), [(plain, True), (int8, True), (repacked, False)])
def test_spoils_all_logits_in_place_or_says_that_it_could_not(make, expected):
    head = make()
    healthy, addresses = head.logits(), [tensor.data_ptr() for tensor in head.parameters()]
    overwrite, worked = weights.spoil_all_logits(head, DTYPE)
    assert worked == head.logits().isnan().all() == expected
    assert [tensor.data_ptr() for tensor in head.parameters()] == addresses
    overwrite.undo()
    assert torch.equal(head.logits(), healthy)
