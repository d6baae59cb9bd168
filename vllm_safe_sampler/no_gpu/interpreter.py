"""Makes Triton's interpreter behave as a GPU does, where vLLM depends on it."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton.language as tl
import wrapt
from triton.backends.nvidia.driver import CudaDriver
from triton.language.extra import libdevice
from triton.runtime.autotuner import Autotuner
from triton.runtime.interpreter import GridExecutor, ReduceOps, TensorHandle, _implicit_cvt


def install() -> None:
    # vLLM disables Triton unless it sees one active driver, though the interpreter uses none.
    CudaDriver.is_active = staticmethod(lambda: True)
    CudaDriver.__init__ = _load_no_driver
    # These are stubs until a compiler fills them in. vLLM samples and counts NaNs with them.
    libdevice.log1p, libdevice.isnan = _log1p, lambda values: values != values
    wrapt.wrap_function_wrapper(ReduceOps, "min_max", _tolerate_all_nan)
    wrapt.wrap_function_wrapper(Autotuner, "run", _skip_autotuning)
    wrapt.wrap_function_wrapper(GridExecutor, "__call__", _convert_tensors_from_grid)


def _load_no_driver(driver: CudaDriver) -> None:
    """vLLM's linear-attention code asks Triton for its device, and takes this error for a CPU."""
    raise RuntimeError("--no-gpu loads no GPU driver")


def _log1p(values: tl.tensor) -> tl.tensor:
    return tl.tensor(TensorHandle(np.log1p(values.handle.data), values.handle.dtype), values.type)


def _tolerate_all_nan(stock: Callable[..., Any], _: ReduceOps, args: Any, kwargs: Any) -> Any:
    """A GPU's argmax of NaNs gives some index. NumPy's raises, which would slander policy `off`."""
    if kwargs.get("idx_reduce_op") is np.nanargmax:
        kwargs["idx_reduce_op"] = lambda values, **how: np.fmax(values, -np.inf).argmax(**how)
    return stock(*args, **kwargs)


def _skip_autotuning(stock: Callable[..., Any], tuner: Autotuner, args: Any, kwargs: Any) -> Any:
    """Triton times a kernel's configurations through a GPU driver, unless there is only one."""
    tuner.configs = tuner.configs[:1]
    return stock(*args, **kwargs)


def _convert_tensors_from_grid(
    stock: Callable[..., Any], launch: GridExecutor, args: Any, kwargs: Any
) -> Any:
    """vLLM's `causal_conv1d_fn` replaces kernel arguments from its grid function.

    The interpreter has turned tensors into pointers by then, and would pass these on as they are.
    """
    stock_grid = launch.grid

    def grid(arguments: dict[str, Any]) -> tuple[int, ...]:
        sizes = stock_grid(arguments)
        for name, value in arguments.items():
            if isinstance(value, torch.Tensor) and name not in launch.constexprs:
                arguments[name] = _implicit_cvt(value)
        return sizes

    if callable(stock_grid):
        launch.grid = grid
    return stock(*args, **kwargs)
