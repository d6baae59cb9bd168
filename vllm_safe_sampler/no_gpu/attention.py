"""Paged attention and its cache upkeep, in place of kernels that are slow when interpreted."""

import ctypes
from typing import Any

import torch
from vllm.v1.attention.backends import triton_attn
from vllm.v1.attention.ops.triton_prefill_attention import context_attention_fwd
from vllm.v1.attention.ops.triton_unified_attention import unified_attention
from vllm.v1.worker.utils import KVBlockZeroer

_KERNEL_ONLY = ("sinks", "output_scale", "mm_prefix_range", "rswa_prefix_lens")
_zero_by_kernel = KVBlockZeroer.zero_block_ids


def install(keep_kernel: bool) -> None:
    triton_attn.triton_reshape_and_cache_flash = _store
    triton_attn.unified_attention = unified_attention if keep_kernel else _attend
    triton_attn.context_attention_fwd = context_attention_fwd if keep_kernel else _attend_both_ways
    KVBlockZeroer.zero_block_ids = _zero_by_kernel if keep_kernel else _zero


def _zero(zeroer: Any, block_ids: list[int]) -> None:
    if zeroer._meta is not None:
        segments = zip(*(table.tolist() for table in zeroer._meta[:3]), strict=True)
        for address, stride, size in segments:  # Strides and sizes count 4-byte words.
            for block_id in block_ids:
                ctypes.memset(address + 4 * stride * block_id, 0, 4 * size)


def _store(
    key: torch.Tensor,
    value: torch.Tensor,
    key_cache: torch.Tensor,
    value_cache: torch.Tensor,
    slot_mapping: torch.Tensor,
    *quantization: Any,
) -> None:
    if key_cache.dtype != key.dtype:
        raise ValueError("--no-gpu does not support --kv-cache-dtype")
    (tokens,) = torch.where(slot_mapping >= 0)
    slots, block_size = slot_mapping[tokens], key_cache.shape[1]
    for cache, new in (key_cache, key), (value_cache, value):
        cache[slots // block_size, slots % block_size] = new[tokens]


def _attend(**call: Any) -> None:
    plain = call["causal"] is True and call["chunk_lookback"] < 0 and not call["use_alibi_sqrt"]
    if not plain or any(call[option] is not None for option in _KERNEL_ONLY):
        unified_attention(**call)
        return
    queries, block_size = call["q"], call["k"].shape[1]
    group_size = queries.shape[1] // call["k"].shape[2]
    bounds = call["cu_seqlens_q"].tolist()
    for request, length in enumerate(call["seqused_k"].tolist()):
        rows, positions = slice(bounds[request], bounds[request + 1]), torch.arange(length)
        slots = call["block_table"][request, positions // block_size], positions % block_size
        keys, values = (call[x][slots].float().repeat_interleave(group_size, 1) for x in "kv")
        scores = torch.einsum("qhd,khd->hqk", queries[rows].float(), keys) * call["softmax_scale"]
        distance = positions[length - scores.shape[1] :, None] - positions
        weights = _biased(scores, distance, call).softmax(dim=-1)
        call["out"][rows] = torch.einsum("hqk,khd->qhd", weights, values)


def _attend_both_ways(**call: Any) -> None:
    """An encoder's attention, which has no cache."""
    has_window = max(call["sliding_window_q"], call["sliding_window_k"]) > 0
    if call["is_causal"] or has_window or call["sinks"] is not None:
        context_attention_fwd(**call)
        return
    for start, length in zip(
        call["b_start_loc"].tolist(), call["b_seq_len"].tolist(), strict=False
    ):
        rows = slice(start, start + length)
        q, k, v = (call[x][rows].float().transpose(0, 1) for x in "qkv")
        call["o"][rows] = torch.nn.functional.scaled_dot_product_attention(
            q, k, v, scale=call["softmax_scale"], enable_gqa=True
        ).transpose(0, 1)


def _biased(scores: torch.Tensor, distance: torch.Tensor, call: dict[str, Any]) -> torch.Tensor:
    if cap := call["softcap"]:
        scores = cap * torch.tanh(scores / cap)
    if (slopes := call["alibi_slopes"]) is not None:
        scores = scores - slopes[:, None, None] * distance
    hidden = distance < 0
    if (window := call["window_size"][0]) >= 0:
        hidden |= distance > window
    return scores.masked_fill(hidden, -torch.inf)
