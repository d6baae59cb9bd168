import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
    os.environ["SAFE_SAMPLER_NO_GPU"] = "1"


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    from tests.support.tiny import TinyLlama

    return TinyLlama(tmp_path_factory.mktemp("tiny-llama"))
