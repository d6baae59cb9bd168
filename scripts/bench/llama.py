"""llama.cpp's sampler chain, called through its C interface."""

import ctypes
from collections.abc import Callable
from ctypes import c_bool, c_float, c_int32, c_int64, c_size_t, c_uint32, c_void_p
from pathlib import Path
from typing import Any

import numpy as np
import torch

_TOKEN = np.dtype([("id", np.int32), ("logit", np.float32), ("p", np.float32)])


class _Candidates(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("size", c_size_t), ("selected", c_int64), ("sorted", c_bool))


def llama_chain(
    path: Path, batches: list[torch.Tensor], temperature: float, top_k: int = 0, top_p: float = 1
) -> Callable[[int], list[int]]:
    """It samples one row at a time, as its server does.

    Its input, a list of tokens with float32 logits, is built beforehand and only copied here.
    """
    library = ctypes.CDLL(str(path.resolve()))

    def call(name: str, *args: Any) -> c_void_p:
        function = getattr(library, f"llama_sampler_{name}")
        function.restype = c_void_p
        return c_void_p(function(*args))

    chain = call("chain_init", c_bool(True))  # a struct of one field: no_perf
    # Top-k first is its fastest order, and draws from the same distribution.
    stages = [call("init_top_k", c_int32(top_k))] if top_k else []
    stages += [call("init_temp", c_float(temperature))]
    stages += [call("init_top_p", c_float(top_p), c_size_t(1))] if top_p < 1 else []
    for stage in [*stages, call("init_dist", c_uint32(0))]:
        call("chain_add", chain, stage)

    prepared = np.zeros((len(batches), *batches[0].shape), _TOKEN)
    prepared["id"] = np.arange(prepared.shape[-1])
    prepared["logit"] = torch.stack(batches).float().numpy()
    tokens = np.empty_like(prepared[0, 0])
    address, ids, raw = tokens.ctypes.data, tokens["id"], tokens.view(np.uint8)

    def sample(step: int) -> list[int]:
        drawn = []
        for row in prepared[step].view(np.uint8):
            raw[:] = row
            candidates = _Candidates(address, len(tokens), -1, False)
            library.llama_sampler_apply(chain, ctypes.byref(candidates))
            drawn.append(ids[candidates.selected])
        return drawn

    return sample
