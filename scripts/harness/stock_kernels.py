"""Stock vLLM's Triton sampling path, loaded from its sources without importing vLLM.

It needs only torch and Triton, and runs on a GPU or under Triton's interpreter.
"""

import functools
import importlib.util
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import triton
import triton.language as tl


def stock_sample(logits, params):
    """The tokens that stock vLLM draws. The logits are left as they are."""
    return stock_sampler(params, logits.shape[-1])(logits)


def stock_sampler(params, vocab_size):
    """`stock_sample` for timing: the steps are chosen beforehand, as vLLM does on the host."""
    gumbel = _load("v1/worker/gpu/sample/gumbel.py")
    min_p = _load("v1/worker/gpu/sample/min_p.py")
    slots = params.slots

    def in_use(table, off):
        return table is not None and bool((table[slots] != off).any())

    temperature = params.temperature[slots]
    use_temperature = bool(((temperature != 0) & (temperature != 1)).any())
    use_min_p = in_use(params.min_p, 0)
    use_top_k = in_use(params.top_k, vocab_size)
    use_top_p = in_use(params.top_p, 1)

    def sample(logits):
        if use_temperature or use_min_p or use_top_k or use_top_p:
            logits = logits.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        if use_temperature:
            gumbel.apply_temperature(logits, slots, params.temperature)
        if use_min_p:
            min_p.apply_min_p(logits, slots, params.min_p)
        if use_top_k or use_top_p:
            _top_k_top_p(logits.is_cuda)(
                logits if logits.is_cuda else logits.as_subclass(_Interpreted),
                params.top_k[slots] if use_top_k else None,
                params.top_p[slots] if use_top_p else None,
            )
        return gumbel.gumbel_sample(
            logits if logits.stride(-1) == 1 else logits.contiguous(),
            slots,
            params.temperature,
            params.seeds,
            params.positions,
            apply_temperature=False,
            is_drafting=False,
        )

    return sample


class _Interpreted(torch.Tensor):
    """A CPU tensor that passes the launcher's check for a GPU."""

    is_cuda = True


@functools.cache
def _top_k_top_p(on_gpu):
    module = _load.__wrapped__("v1/sample/ops/topk_topp_triton.py")
    if not on_gpu:
        # The interpreter runs programs in turn, so only a lone one gets past a grid barrier.
        module.num_sms = module.capacity = lambda *_: 1
        module.range = _compiled_range
    return module.apply_top_k_top_p_triton


def _compiled_range(*bounds):
    """Compiled loops count in tensors, whose methods vLLM calls; interpreted ones in ints."""
    for index in range(*bounds):
        yield bounds[0] * 0 + index


@functools.cache
def _load(source):
    package = importlib.util.find_spec("vllm")
    if package is None:
        raise ModuleNotFoundError("Put the folder that holds vLLM's sources on PYTHONPATH.")
    path = Path(package.submodule_search_locations[0], source)
    spec = importlib.util.spec_from_file_location(f"stock_{path.stem}", path)
    module = importlib.util.module_from_spec(spec)
    with mock.patch.dict(sys.modules, _STAND_INS):
        spec.loader.exec_module(module)
    return module


@triton.jit
def _no_drafts():
    tl.static_assert(False, "only drafting reaches this")


# What those files import from the rest of vLLM. None of it takes part in sampling.
_STAND_INS = {
    "vllm.triton_utils": SimpleNamespace(HAS_TRITON=True, tl=tl, triton=triton),
    "vllm.platforms": SimpleNamespace(
        current_platform=SimpleNamespace(is_rocm=lambda: torch.version.hip is not None)
    ),
    "vllm.v1.worker.gpu.spec_decode.draft_logits": SimpleNamespace(draft_logits_row=_no_drafts),
    "vllm.model_executor.warmup.jit_warmup_triton_helper": SimpleNamespace(
        DispatchSpec=None,
        TritonWarmupTensor=None,
        triton_kernel_dispatcher_with_warmup=lambda **_: lambda function: function,
    ),
}
