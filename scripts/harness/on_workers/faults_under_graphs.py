"""The planted faults, for an engine that replays CUDA graphs."""

import planted_faults
import wrapt
from vllm.model_executor.layers.attention import Attention

Faults = planted_faults.Faults


@wrapt.patch_function_wrapper(Attention, "__init__")
def _prepare_before_capture(stock, layer, args, kwargs):
    """A graph replays only the kernels that ran while it was captured."""
    stock(*args, **kwargs)
    planted_faults.nan_marks(layer)
