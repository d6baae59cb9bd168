import pytest
import torch

from tests.sampling.backends import load_backend


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.slow)])
def backend(request):
    torch.manual_seed(0)
    return load_backend(request.param)
