"""Sends a test down the GPU's path: on a GPU if there is one, or under Triton's interpreter."""

import contextlib
from unittest import mock

import torch

from vllm_safe_sampler.sampling import kernels

HAS_GPU = torch.cuda.is_available()
DEVICE = "cuda" if HAS_GPU else "cpu"


def gpu_path():
    if HAS_GPU:
        return contextlib.nullcontext()
    return mock.patch.object(kernels, "is_gpu", lambda device: True)


@contextlib.contextmanager
def launches():
    """Lists the Triton kernels that this process launches, ours and vLLM's, by name."""
    from triton.runtime import KernelInterface

    names, stock = [], KernelInterface.__getitem__

    def launcher(kernel, grid):
        names.append(getattr(kernel.fn, "__name__", None))
        return stock(kernel, grid)

    with mock.patch.object(KernelInterface, "__getitem__", launcher):
        yield names
