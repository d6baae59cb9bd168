"""The fused sampler for code that has logits and no engine."""

import torch

from vllm_safe_sampler.library.gpu_sampling import sample_on_gpu
from vllm_safe_sampler.library.tables import PerRow, Tables
from vllm_safe_sampler.sampling import kernels, plain_torch
from vllm_safe_sampler.sampling.memory import as_plain, is_traced

_NATIVE_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def sample(
    logits: torch.Tensor,
    temperature: PerRow = 1.0,
    top_k: PerRow | None = None,
    top_p: PerRow | None = None,
    min_p: PerRow | None = None,
    seed: PerRow | torch.Generator | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Draw one token from each row of `logits`, which are left as they are.

    Returns int64 tokens and an int32 `Verdict` for each row. A DAMAGED row's NaN tokens had
    probability 0. From EMPTY up, the token is a valid id that means nothing: do not use it.

    Each parameter is a scalar or has one value per row. Temperature 0 is greedy. The filters
    apply after the temperature, in vLLM's order: min-p, top-k, top-p.

    `seed` selects the noise, and the same seed always selects the same noise:
    - None or a `torch.Generator`: fresh noise at each call, from torch's CPU generator or that
      one. Use these in a decoding loop, where a fixed seed would favour the same tokens each step.
    - One integer: each row gets noise of its own, decided by the seed and the row's index.
    - One integer per row: a row's token does not depend on the rest of the batch.

    On a GPU, only the first call for a dtype and vocabulary size waits for the device. So a
    parameter that is a tensor there is not read: a value out of range makes its row EMPTY.
    """
    if is_traced():
        if not torch.compiler.is_dynamo_compiling():
            raise TypeError("sample needs plain tensors: call it outside torch.func and tracers")
        return torch.compiler.disable(sample)(logits, temperature, top_k, top_p, min_p, seed)
    logits = _checked(logits)
    tables = Tables(logits)
    params = tables.build(temperature, top_k, top_p, min_p, seed)
    if tables.for_gpu:
        return sample_on_gpu(logits.detach(), params, tables.in_range)
    backend = kernels.backend(is_cpu=True)
    if backend is plain_torch:  # It writes to every row.
        return backend.fused_sample(logits.detach().clone(), params)
    return backend.fused_sample(logits, params, in_place=False)


def _checked(logits: torch.Tensor) -> torch.Tensor:
    if not isinstance(logits, torch.Tensor) or not logits.is_floating_point():
        found = logits.dtype if isinstance(logits, torch.Tensor) else type(logits).__name__
        raise TypeError(f"logits must be a floating-point torch.Tensor, not {found}")
    logits = as_plain("logits", logits)
    if logits.ndim != 2 or logits.shape[1] == 0:
        raise ValueError(
            f"logits must have shape [rows, vocabulary], with at least one token in the "
            f"vocabulary; got {list(logits.shape)}"
        )
    return logits if logits.dtype in _NATIVE_DTYPES else _as_float32(logits.detach())


def _as_float32(logits: torch.Tensor) -> torch.Tensor:
    if logits.dtype == torch.float64:
        # Under a large common offset, float32 would lose the differences between tokens.
        lowest = torch.finfo(logits.dtype).min
        top = logits.nan_to_num(nan=lowest, posinf=0).amax(dim=-1, keepdim=True)
        logits = logits - top
    return logits.float()
