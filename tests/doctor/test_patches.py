import pytest
import torch
from torch import nn

from vllm_safe_sampler.doctor.patches import Patches


def test_methods_fields_and_properties_are_put_back_after_an_error():
    layer, weight = nn.Identity(), torch.zeros(1)
    fields = dict(vars(layer))
    with pytest.raises(KeyError), Patches() as patches:
        patches.replace(layer, "forward", torch.neg)
        patches.replace(layer, "training", False)
        patches.replace(weight, "requires_grad", True)
        assert (layer(torch.tensor(1)), layer.training, weight.requires_grad) == (-1, False, True)
        raise KeyError
    assert vars(layer) == fields
    assert not weight.requires_grad
