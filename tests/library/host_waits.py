"""Finds the calls that would make the host wait for a GPU, or that sort, on any device."""

import contextlib

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

BLOCKING_COPY = "a blocking copy from the host"

# These reach no operator when the tensor is on the CPU.
_READS = {"tolist", "numpy", "cpu", "__array__"}
_READING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_SORTS = {"sort", "topk", "kthvalue"}


@contextlib.contextmanager
def waits_and_sorts():
    found = []

    class Functions(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            kwargs = kwargs or {}
            if function.__name__ in _READS:
                found.append(function.__name__)
            elif function is torch.Tensor.to and args[0].is_cpu and not kwargs.get("non_blocking"):
                targets = *args[1:], *kwargs.values()
                found.extend(BLOCKING_COPY for it in targets if isinstance(it, torch.device))
            return function(*args, **kwargs)

    class Operators(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            name = operator.overloadpacket.__name__
            if name in _SORTS or _READING_TAGS.intersection(operator.tags):
                found.append(name)
            return operator(*args, **(kwargs or {}))

    with Functions(), Operators():
        yield found
