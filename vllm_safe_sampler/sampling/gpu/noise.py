"""vLLM's Gumbel noise, a function of a token's hash, and a cheap bound on it."""

# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl

from vllm_safe_sampler.sampling.gpu import constants as const


@triton.jit
def noise_stream(seed, position):
    """The state of MurmurHash3 after everything but the token id."""
    state = _absorb(tl.cast(0, tl.uint32), seed)
    return _absorb(_absorb(state, seed >> 32), position)


@triton.jit
def token_hash(stream, ids):
    state = _absorb(stream, ids) ^ 16
    state = (state ^ (state >> 16)) * 0x85EBCA6B
    state = (state ^ (state >> 13)) * 0xC2B2AE35
    return state ^ (state >> 16)


@triton.jit
def gumbel(hashed):
    """-log(-log(1 - u)), with eight terms of a series where 1 - u would lose the winning tail."""
    high, low = (hashed >> 16).to(tl.float32), (hashed & 0xFFFF).to(tl.float32)
    uniform = high * 2.0**-16 + (low + 0.5) * 2.0**-32  # (hash + 0.5) / 2**32, rounded once.
    series = tl.zeros_like(uniform)
    for power in tl.static_range(8, 0, -1):
        series = uniform * (1.0 / power + series)
    direct = -tl.log(tl.maximum(1.0 - uniform, 2.0**-24))
    return -tl.log(tl.where(uniform < 0.25, series, direct))


@triton.jit
def gumbel_bound(hashed):
    """At least `gumbel`, up to rounding, and close to it in the winning tail. No logarithm.

    The noise is at most -log(u). A float's bits, read as an integer, are 2**23 * (127 + log2 x)
    at powers of two and a little less between them.
    """
    bits = hashed.to(tl.float32).to(tl.int32, bitcast=True)
    return tl.fma(bits.to(tl.float32), -const.LN_2 * 2.0**-23, const.LN_2 * (127 + 32))


@triton.jit
def _absorb(state, word):
    word = word.to(tl.uint32) * 0xCC9E2D51
    state ^= ((word << 15) | (word >> 17)) * 0x1B873593
    return ((state << 13) | (state >> 19)) * 5 + 0xE6546B64
