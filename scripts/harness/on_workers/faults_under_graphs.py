"""The planted faults, for an engine that replays CUDA graphs and may not wait for its GPU."""

import planted_faults
import wrapt
from vllm.model_executor.layers.attention import Attention
from vllm.utils.gpu_sync_debug import gpu_sync_allowed

from vllm_safe_sampler.worker.findings import WeightFindings

Faults = planted_faults.Faults


@wrapt.patch_function_wrapper(Attention, "__init__")
def _prepare_before_capture(stock, layer, args, kwargs):
    """A graph replays only the kernels that ran while it was captured."""
    stock(*args, **kwargs)
    planted_faults.nan_marks(layer)


@wrapt.patch_function_wrapper(WeightFindings, "scan")
def _let_the_scan_wait(stock, findings, args, kwargs):
    """The first step after a change of weights, or a reset of the prefix cache, reads them all."""
    with gpu_sync_allowed():
        return stock(*args, **kwargs)
