"""vLLM's Gumbel noise, a function of the MurmurHash3 of (seed, position, token)."""

from typing import Any, NamedTuple

import numpy as np

from vllm_safe_sampler.sampling.cpu.simd import LANES, inlined, load

MAX_NOISE = 33 * np.log(2)  # that of hash 0
_UINT32 = 0xFFFFFFFF


class Stream(NamedTuple):
    """One row's source of noise."""

    state: int  # the hash's state, ready for the token
    token_keys: int  # address of each token's `murmur_key`, which is half the work of its hash


@inlined
def open_stream(seed: int, position: int, token_keys: int) -> Stream:
    state = 0
    for word in (seed, seed >> 32, position):
        key = _rotate(_rotate(word * 0xCC9E2D51, 15) * 0x1B873593, 13)
        state = _rotate((state ^ key) * 5 + 0xE6546B64, 13)
    return Stream(state, token_keys)


@inlined
def _rotate(word: int, bits: int) -> int:
    return (word << bits | (word & _UINT32) >> (32 - bits)) & _UINT32


@inlined
def block_hashes(stream: Stream, block: int) -> Any:
    """A block's hashes but for the last step, which leaves their upper 16 bits as they are."""
    keys = load(stream.token_keys + 4 * LANES * block, np.uint32)
    state = ((keys ^ stream.state) * 5 + 0xE6546B64) ^ 16
    state = (state ^ state >> 16) * 0x85EBCA6B
    return (state ^ state >> 13) * 0xC2B2AE35


@inlined
def gumbel(unfinished_hash: np.uint32) -> np.float32:
    one = np.float32(1)
    uniform = np.float32(((unfinished_hash ^ unfinished_hash >> 16) + 0.5) * 2.0**-32)
    if uniform >= 0.25:
        return -np.log(-np.log(max(one - uniform, np.float32(2.0**-24))))
    series = np.float32(0)
    for power in range(8, 0, -1):
        series = uniform * (one / np.float32(power) + series)
    return -np.log(series)
