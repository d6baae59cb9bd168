"""vLLM's Gumbel noise, in steps that can be taken apart: stream, hash, uniform, noise.

The noise falls as the hash rises, so the lowest hash of a group bounds the group's noise.
"""

import triton
import triton.language as tl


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
def to_uniform(hashed):
    """(hash + 0.5) / 2**32, rounded once: each half converts exactly."""
    high, low = (hashed >> 16).to(tl.float32), (hashed & 0xFFFF).to(tl.float32)
    return high * 2.0**-16 + (low + 0.5) * 2.0**-32


@triton.jit
def gumbel(uniform):
    """-log(-log(1 - u)), with eight terms of a series where 1 - u would lose the winning tail."""
    series = tl.zeros_like(uniform)
    for power in tl.static_range(8, 0, -1):
        series = uniform * (1.0 / power + series)
    direct = -tl.log(tl.maximum(1.0 - uniform, 2.0**-24))
    return -tl.log(tl.where(uniform < 0.25, series, direct))


@triton.jit
def gumbel_bound(uniform):
    """At least the noise of this uniform or any larger one, since -log(1 - u) >= u."""
    return -tl.log(uniform)


@triton.jit
def _absorb(state, word):
    word = word.to(tl.uint32) * 0xCC9E2D51
    state ^= ((word << 15) | (word >> 17)) * 0x1B873593
    return ((state << 13) | (state >> 19)) * 5 + 0xE6546B64
