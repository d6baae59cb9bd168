"""Plain torch in place of the CUDA kernels of vLLM 0.2. All of its Python runs as released."""

import json
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode
from torch.testing._internal.distributed.fake_pg import FakeStore

from tests.patches.releases import Release, absent_modules, stand_in


def attend(query, key, value, bias, scale):
    """Each argument is [tokens, heads, head size]."""
    heads_first = (x.transpose(0, 1).float() for x in (query, key, value))
    return F.scaled_dot_product_attention(*heads_first, bias, scale=scale).transpose(0, 1)


def prompt_attention(query, key, value, attn_bias, p, scale):
    """`attn_bias` is the lengths of several prompts, or the ALiBi bias of one."""
    lengths, alibi = (
        (attn_bias, 0) if isinstance(attn_bias, list) else ([len(key[0])], attn_bias[0])
    )
    prompts = zip(*(x[0].split(lengths) for x in (query, key, value)), strict=True)
    outputs = [
        attend(q, k, v, torch.full((len(q), len(q)), -torch.inf).triu(1) + alibi, scale)
        for q, k, v in prompts
    ]
    return torch.cat(outputs)[None]


def by_slot(cache, like):
    return cache.view(-1, *like.shape[1:])


def reshape_and_cache(key, value, key_cache, value_cache, slots):
    by_slot(key_cache, key)[slots] = key
    by_slot(value_cache, value)[slots] = value


def copy_blocks(key_caches, value_caches, copies):
    for cache in key_caches + value_caches:
        for source, targets in copies.items():
            cache[targets] = cache[source].clone()


def paged_attention(out, query, keys, values, _, scale, tables, lengths, block_size, __, slopes):
    for i, length in enumerate(lengths.tolist()):
        slots = (tables[i, :, None] * block_size + torch.arange(block_size)).flatten()[:length]
        bias = None if slopes is None else slopes[:, None, None] * torch.arange(1 - length, 1)
        key, value = by_slot(keys, query)[slots], by_slot(values, query)[slots]
        out[i] = attend(query[i : i + 1], key, value, bias, scale)[0]


def rotary_embedding(positions, query, key, head_size, cos_sin, is_neox):
    cos, sin = cos_sin[positions][:, None].chunk(2, dim=-1)
    for x in (query, key):
        a, b = x.unflatten(1, (-1, head_size)).chunk(2, dim=-1)
        x.copy_(torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1).flatten(1))


def rms_norm(out, x, weight, epsilon):
    out.copy_(F.rms_norm(x, weight.shape, weight, epsilon))


def silu_and_mul(out, x):
    gate, up = x.chunk(2, dim=-1)
    out.copy_(F.silu(gate) * up)


KERNELS = {
    "activation_ops": {"silu_and_mul": silu_and_mul},
    "attention_ops": {"paged_attention_v1": paged_attention},
    "cache_ops": {"reshape_and_cache": reshape_and_cache, "copy_blocks": copy_blocks},
    "cuda_utils": {"get_device_attribute": lambda *_: 1 << 16},
    "layernorm_ops": {"rms_norm": rms_norm},
    "pos_encoding_ops": {"rotary_embedding": rotary_embedding},
    "quantization_ops": {},
}
XFORMERS = {
    "xformers": {"ops": stand_in("ops", memory_efficient_attention_forward=prompt_attention)},
    "xformers.ops": {"AttentionBias": object},
    "xformers.ops.fmha.attn_bias": {
        "BlockDiagonalCausalMask": SimpleNamespace(from_seqlens=list),
        "LowerTriangularMaskWithTensorBias": torch.Tensor.float,
    },
}


def read_config(model, *_):
    """transformers 5 rewrites fields that this release reads, so it gets the file as it stands."""
    return SimpleNamespace(**json.loads(Path(model, "config.json").read_text()))


def load(folder, *, patched):
    vllm = Release("vllm-0.2.1.post1", "vllm", folder, patched=patched)
    for module, kernels in KERNELS.items():
        vllm.replace(module, **kernels)
    vllm.replace(
        "engine.ray_utils", ray=None, RayWorker=None, initialize_cluster=lambda *_: (None, None)
    )
    with absent_modules(XFORMERS):
        vllm["worker.worker"]
    vllm["config"].get_config = read_config
    return vllm


class CudaIsCpu(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.Tensor.cuda:
            return args[0]
        kwargs = {k: v for k, v in (kwargs or {}).items() if k not in ("device", "pin_memory")}
        result = function(*args, **kwargs)
        # What `empty` returns is undefined. Here it is the worst that a GPU's memory can hold.
        is_dirty = function is torch.empty and result.is_floating_point()
        return result.fill_(torch.nan) if is_dirty else result


@contextmanager
def fake_gpu(*releases):
    answers = {
        "current_device": "cpu",
        "get_device_properties": SimpleNamespace(total_memory=1 << 21),
        "max_memory_allocated": 0,
        **dict.fromkeys(["set_device", "reset_peak_memory_stats", "synchronize", "current_stream"]),
    }
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    with pytest.MonkeyPatch.context() as monkeypatch, CudaIsCpu():
        for name, answer in answers.items():
            monkeypatch.setattr(torch.cuda, name, mock.Mock(return_value=answer))
        monkeypatch.setattr(torch.cuda, "Stream", mock.Mock)
        monkeypatch.setattr(torch.cuda, "Event", mock.Mock)
        for vllm in releases:
            # It may run once in a process, and the tests start many engines.
            vllm["model_executor.parallel_utils.parallel_state"].initialize_model_parallel()
            monkeypatch.setattr(vllm["worker.worker"], "initialize_model_parallel", mock.Mock())
        yield
    torch.distributed.destroy_process_group()
