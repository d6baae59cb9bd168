"""Keeps one request's `extra_args` from raising as the engine pickles a step for its workers."""

import copy
import pickle
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.core.sched.output import NewRequestData

# The real call is this much deeper in the stack, at most, and deep nesting overflows it.
_SPARE_LEVELS = 30


def has_worker_processes(config: "VllmConfig") -> bool:
    return config.parallel_config.distributed_executor_backend not in ("uni", "external_launcher")


def replace_unsendable(new: "NewRequestData") -> None:
    """With something that is no dict, for which the worker refuses the request."""
    nested: object = new.sampling_params.extra_args
    for _ in range(_SPARE_LEVELS):
        nested = [nested]
    try:
        pickle.dumps(nested)
    except Exception as error:  # `__reduce__` raises what it likes.
        new.sampling_params = copy.copy(new.sampling_params)
        new.sampling_params.extra_args = type(error).__name__
