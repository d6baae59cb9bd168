"""Which weights a quantised model must get from its checkpoint."""

import pytest
import torch
from torch import nn


@pytest.mark.slow
def test_what_no_checkpoint_holds_is_not_expected():
    from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod
    from vllm.model_executor.layers.quantization.online.fp8 import Fp8PerTensorOnlineLinearMethod

    from vllm_safe_sampler.doctor.loading import expected_weights

    model = nn.ModuleDict({name: nn.Linear(2, 2) for name in ("stored", "online")})
    model.stored.input_scale_ub = nn.Parameter(torch.ones(1))
    model.stored.qzeros = nn.Parameter(torch.empty(0))
    model.online.quant_method = Fp8PerTensorOnlineLinearMethod  # An instance needs an engine.
    model["attention"] = nn.Module()
    model.attention.quant_method = BaseKVCacheMethod(quant_config=None)
    model.attention.quant_method.create_weights(model.attention)
    assert "attention.k_scale" in dict(model.named_parameters())
    assert expected_weights(model) == {"stored.weight", "stored.bias"}
