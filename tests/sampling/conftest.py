import os

import pytest
import torch

from tests.sampling.backends import load_backend

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.slow)])
def backend(request):
    torch.manual_seed(0)
    return load_backend(request.param)
