"""Lets Triton compile and launch for a GPU that is not there. A launch stops short of CUDA.

The process must have imported Triton without TRITON_INTERPRET.
"""

from types import SimpleNamespace

import triton
from triton.backends.compiler import GPUTarget


def pretend(architecture):
    """Each architecture is a device of its own, since Triton keeps its binaries by device."""
    utils = SimpleNamespace(
        get_device_properties=lambda device: {"max_shared_mem": 48 * 1024},
        # The module, the function, its registers and spills, and the most threads that it takes.
        load_binary=lambda *binary: (object(), 0, 0, 0, 1024),
        unload_module=lambda module: None,
    )
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: architecture,
            get_current_target=lambda: GPUTarget("cuda", architecture, 32),
            get_current_stream=lambda device: None,
            launcher_cls=lambda source, metadata: lambda *arguments: None,
            utils=utils,
        )
    )
