"""Sends a test down the GPU's path: on a GPU if there is one, or under Triton's interpreter."""

import contextlib
from importlib.metadata import version
from unittest import mock

import numpy as np
import torch
from packaging.version import Version

from vllm_safe_sampler.sampling import kernels

HAS_GPU = torch.cuda.is_available()
DEVICE = "cuda" if HAS_GPU else "cpu"


@contextlib.contextmanager
def gpu_path():
    with contextlib.ExitStack() as patches:
        if not HAS_GPU:
            patches.enter_context(mock.patch.object(kernels, "is_gpu", lambda device: True))
            if Version(version("triton")) < Version("3.8"):
                patches.enter_context(_interpreting_bools())
        yield


def _interpreting_bools():
    """Triton 3.7, of vLLM 0.29 to 0.32, compiles a bool argument, but its interpreter raises."""
    import triton.language as tl
    from triton.runtime import interpreter

    stock = interpreter._implicit_cvt

    def convert(argument):
        if isinstance(argument, bool):
            return tl.tensor(interpreter.TensorHandle(np.array([argument]), tl.int1), tl.int1)
        return stock(argument)

    return mock.patch.object(interpreter, "_implicit_cvt", convert)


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
