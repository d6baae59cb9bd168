"""Keeps from the kernels any tensor whose values are not simply at its address.

The kernels read raw memory, so such a tensor would crash the process or give a wrong answer.
"""

import torch
from torch._C import _functorch

_TRACING_MODES = tuple(torch._C._TorchDispatchModeKey.__members__.values())
_DIFFERENTIATION = (_functorch.TransformType.Grad, _functorch.TransformType.Jvp)


def is_traced() -> bool:
    """Whether torch is compiling, tracing or transforming the caller.

    It would not see a kernel's work, and even the tensors that we make may have no memory.
    """
    return (
        torch.compiler.is_dynamo_compiling()
        or torch._C._are_functorch_transforms_active()
        or _has_tracer()
    )


def can_read_values() -> bool:
    """Whether Python may branch on a tensor's values: under `torch.func.grad`, not under `vmap`."""
    transforms = _functorch.get_interpreter_stack() or ()
    return not _has_tracer() and all(each.key() in _DIFFERENTIATION for each in transforms)


def _has_tracer() -> bool:
    return torch._C._is_tracing() or (
        torch._C._len_torch_dispatch_stack() > 0
        and any(map(torch._C._get_dispatch_mode, _TRACING_MODES))
    )


def require_dense(name: str, tensor: torch.Tensor) -> None:
    if tensor.layout is not torch.strided or tensor.is_nested:
        found = "a nested one" if tensor.is_nested else tensor.layout
        raise TypeError(f"{name} must be a dense tensor, not {found}")


def as_plain(name: str, tensor: torch.Tensor) -> torch.Tensor:
    """The same values in memory that a kernel can read, or a TypeError. Seldom a copy."""
    if type(tensor) is not torch.Tensor:
        if torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python):
            # Gathering a DTensor here would hang unless every rank made the same call.
            raise TypeError(
                f"{name} must be a plain tensor, not {type(tensor).__name__}. "
                "Convert it first, as full_tensor() does for a DTensor."
            )
        tensor = tensor.as_subclass(torch.Tensor)
    require_dense(name, tensor)
    if not _has_memory(tensor):
        if tensor._is_zerotensor():
            return tensor.clone()
        raise TypeError(
            f"{name} must hold values in memory; this tensor is on the meta device, "
            "is a transform's wrapper, or has had its storage freed"
        )
    return tensor.resolve_neg() if tensor.is_neg() else tensor


def as_writable(name: str, tensor: torch.Tensor) -> torch.Tensor:
    """The rows' own memory, for a kernel to repair in place, or a TypeError."""
    plain = as_plain(name, tensor)
    is_copy = plain is not tensor and plain.data_ptr() != tensor.data_ptr()
    if is_copy or _may_overlap(plain):
        raise TypeError(
            f"{name} cannot be repaired in place: the tensor is expanded, overlaps itself "
            "or is computed lazily. Pass a clone."
        )
    return plain


def _has_memory(tensor: torch.Tensor) -> bool:
    try:
        address, available = tensor.data_ptr(), tensor.untyped_storage().nbytes()
    except RuntimeError:  # A wrapper has no storage.
        return False
    span = tensor.nbytes
    if not span:
        return not tensor.is_meta
    if not tensor.is_contiguous():
        steps = zip(tensor.shape, tensor.stride(), strict=True)
        span = (1 + sum((size - 1) * stride for size, stride in steps)) * tensor.itemsize
    # Where the storage is missing, the address is only the offset into it.
    offset = tensor.storage_offset() * tensor.itemsize
    return bool(address != offset and offset + span <= available)


def _may_overlap(tensor: torch.Tensor) -> bool:
    if tensor.is_contiguous():
        return False
    span = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride < span:
            return True
        span += (size - 1) * stride
    return False
