"""Fused sampling in plain torch: the specification that the fused kernels are tested against.

It draws the tokens of vLLM's Triton path: the same noise, order of filters and rules for ties.
It departs from vLLM only in rows so far from 0 that float32 would round the noise away.
"""

import torch

from vllm_safe_sampler.sampling.reference import guard, is_huge, recentred
from vllm_safe_sampler.sampling.rows import RowParams

_UINT32 = 0xFFFFFFFF


def fused_sample(
    logits: torch.Tensor,
    params: RowParams,
    verdicts: torch.Tensor | None = None,
    flat_is_dead: bool = False,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns int64 tokens and int32 verdicts.

    Without `verdicts` the logits are guarded first, in place. With them, the logits have been
    guarded already, and rechecked if masked: no row holds NaN, and each has an entry above -inf.
    """
    if verdicts is None:
        verdicts = guard(logits, flat_is_dead)
    temperature = params.temperature[params.slots]
    greedy = (temperature == 0) | logits.amax(dim=-1).isposinf()
    noise = gumbel_noise(params.seeds[params.slots], params.positions, logits.shape[-1])
    drawn = (apply_filters(apply_temperature(logits, params), params) + noise).argmax(dim=-1)
    return torch.where(greedy, logits.argmax(dim=-1), drawn), verdicts


def apply_temperature(logits: torch.Tensor, params: RowParams) -> torch.Tensor:
    """In float32. Greedy rows come out as NaN and infinities."""
    logits, temperature = logits.float(), params.temperature[params.slots, None]
    top = logits.amax(dim=-1, keepdim=True)
    return torch.where(is_huge(top, temperature), recentred(logits, top), logits) / temperature


def apply_filters(scaled: torch.Tensor, params: RowParams) -> torch.Tensor:
    """Min-p, then top-k, then top-p. Of equal logits, the lowest id ranks first."""
    if params.min_p is not None:
        floor = scaled.amax(dim=-1) + params.min_p[params.slots].log()
        scaled = scaled.masked_fill(scaled < floor[:, None], -torch.inf)
    if params.top_k is None and params.top_p is None:
        return scaled

    ranked, ids = scaled.sort(dim=-1, descending=True, stable=True)
    if params.top_k is not None:
        ranks = torch.arange(scaled.shape[-1], device=scaled.device)
        ranked.masked_fill_(ranks >= params.top_k[params.slots, None], -torch.inf)
    if params.top_p is not None:
        top_p = params.top_p[params.slots, None]
        weights = (ranked - ranked[:, :1]).double().exp()
        # In float32, as in vLLM, where 0.8 of ten equal tokens is eight and not a hair more.
        nucleus = top_p * weights.sum(dim=-1, keepdim=True).float()
        outside = weights.cumsum(dim=-1) - weights >= nucleus
        outside[:, 0] = False
        ranked.masked_fill_(outside & (top_p < 1), -torch.inf)
    return scaled.scatter(-1, ids, ranked)


def gumbel_noise(seeds: torch.Tensor, positions: torch.Tensor, vocab_size: int) -> torch.Tensor:
    """Each token's noise, a decreasing function of the MurmurHash3 of (seed, position, token)."""
    state = torch.zeros_like(seeds)
    for word in (seeds, seeds >> 32, positions):
        state = _absorb(state, word & _UINT32)
    state = _absorb(state[:, None], torch.arange(vocab_size, device=seeds.device)) ^ 16
    state = (state ^ state >> 16) * 0x85EBCA6B & _UINT32
    state = (state ^ state >> 13) * 0xC2B2AE35 & _UINT32
    uniform = (((state ^ state >> 16).double() + 0.5) * 2.0**-32).float()

    # vLLM's -log(1 - u): eight terms of its series where 1 - u would lose the winning tail.
    series = torch.zeros_like(uniform)
    for power in range(8, 0, -1):
        series = uniform * (1 / power + series)
    direct = -(1 - uniform).clamp(min=2.0**-24).log()
    return -torch.where(uniform < 0.25, series, direct).log()


def murmur_key(word: torch.Tensor) -> torch.Tensor:
    """What a word contributes to MurmurHash3's state. It does not depend on that state."""
    return _rotate(_rotate(word * 0xCC9E2D51 & _UINT32, 15) * 0x1B873593 & _UINT32, 13)


def _absorb(state: torch.Tensor, word: torch.Tensor) -> torch.Tensor:
    return ((_rotate(state, 13) ^ murmur_key(word)) * 5 + 0xE6546B64) & _UINT32


def _rotate(word: torch.Tensor, bits: int) -> torch.Tensor:
    return (word << bits | word >> (32 - bits)) & _UINT32
