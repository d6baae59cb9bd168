"""The tracer on plain torch modules, for outputs that no tiny vLLM model has."""

from types import SimpleNamespace

import numpy as np
import torch
from torch import nn

from vllm_safe_sampler.doctor.tracer import Tracer

# Three tokens of request "a" from position 10, two of "b" from 0, and one row of padding.
BATCH = SimpleNamespace(
    req_ids=["a", "b"],
    query_start_loc_np=np.array([0, 3, 5]),
    positions=torch.tensor([10, 11, 12, 0, 1, 0]),
    logits_indices=torch.tensor([2, 4]),
    num_tokens=5,
    num_tokens_after_padding=6,
)


def output(value=0.0, row=0, shape=(6, 4)):
    tensor = torch.zeros(shape)
    tensor[..., row, 1] = value
    return tensor


def trace(*steps):
    """Each step gives, in order of execution, what each module puts out."""
    model = nn.ModuleDict({name: nn.Identity() for step in steps for name in step})
    tracer = Tracer(model, torch.float32, rank=0, stage=0)
    for step in steps:
        tracer.follow(lambda: BATCH)
        for name, tensor in step.items():
            model[name](tensor)
    return {
        key: (seen.output.module, seen.output.position) for key, seen in tracer.sightings.items()
    }


def test_each_request_gets_its_own_first_module_and_position():
    step = {
        "padded": output(torch.nan, 5),
        "batched": (None, output(torch.inf, 4, shape=(1, 6, 4))),
        "logits": output(torch.nan, [0, 1], shape=(2, 4)),
    }
    assert trace(step) == {"b": ("batched", 1), "a": ("logits", 12)}


def test_minus_infinity_is_an_overflow_only_if_nan_follows():
    masking = {"mask": output(-torch.inf), "mlp": output(), "norm": output()}
    overflowing = masking | {"mlp": output(-torch.inf, 1), "norm": output(torch.nan, 1)}
    assert trace(masking, masking) == {}
    assert trace(masking, overflowing) == {"a": ("mlp", 11)}


def test_an_output_that_is_not_by_token_has_no_position():
    assert trace({"vision": output(torch.nan, shape=(9, 4))})["a"] == ("vision", None)


def test_a_shared_module_is_named_after_the_layer_that_calls_it():
    rotary = nn.Identity()
    layers = nn.ModuleList(nn.Sequential(rotary) for _ in range(2))
    tracer = Tracer(nn.ModuleDict({"layers": layers}), torch.float32, rank=0, stage=0)
    tracer.follow(lambda: BATCH)
    layers[0](output(2.0))
    layers[1].forward(output(torch.nan))
    assert tracer.sightings["a"].output.module == "layers.1.0"
    assert [(layer.name, layer.peak, layer.is_finite) for layer in tracer.layers.values()] == [
        ("layers.0", 2, True),
        ("layers.1", 0, False),
    ]
