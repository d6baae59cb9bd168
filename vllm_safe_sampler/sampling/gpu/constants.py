"""The kernels' constants. Read them as `const.NAME`, and never import one by name.

At every launch, Triton compares each global that a kernel names with its value at compilation.
For all of these, that takes longer than the launch. It does not compare a module's attributes.
"""

import zlib

import triton.language as tl

from vllm_safe_sampler.contract.verdict import Verdict
from vllm_safe_sampler.sampling import reference

HEALTHY = tl.constexpr(Verdict.HEALTHY.value)
DAMAGED = tl.constexpr(Verdict.DAMAGED.value)
EMPTY = tl.constexpr(Verdict.EMPTY.value)
DEAD = tl.constexpr(Verdict.DEAD.value)

INF = tl.constexpr(float("inf"))
LOWEST = tl.constexpr(-3.4028234663852886e38)  # Below it there is only -inf.
MAX_SCALED_LOGIT = tl.constexpr(reference.MAX_SCALED_LOGIT)
LN_2 = tl.constexpr(0.6931471805599453)
MAX_NOISE = tl.constexpr(33 * LN_2.value)  # That of hash 0.

BLOCK = tl.constexpr(4096)  # Tokens that the guard takes at a time: 16 bytes a thread, in 16 bits.
GROUP = tl.constexpr(64)  # Tokens in a group.
TILE = tl.constexpr(128)  # Groups in a program that summarizes.
LANES = tl.constexpr(32)  # Groups scored at a time.
BATCH = tl.constexpr(64)  # Groups tallied at a time.

# A row's summary is float32. It starts with the row's parameters, whose tables vLLM keeps in
# host memory, far from the second launch.
TEMPERATURE = tl.constexpr(0)
TOP_K = tl.constexpr(1)
TOP_P = tl.constexpr(2)
MIN_P = tl.constexpr(3)
STREAM = tl.constexpr(4)
HEADER_SIZE = tl.constexpr(32)
# Then come these fields, with room in each for one entry a group.
TOPS = tl.constexpr(0)  # The largest logit.
BOUNDS = tl.constexpr(1)  # No score, logit / temperature + noise, is higher. Not for greedy rows.
MASS = tl.constexpr(2)  # The weights, relative to the group's top. Only for top-p without top-k.
NANS = tl.constexpr(3)  # One entry a tile: the NaNs found.
LISTED = tl.constexpr(4)  # Scratch for the second launch.
NUM_FIELDS = tl.constexpr(5)

# Triton also leaves a module's attributes out of the key of its cache on disk. So each kernel
# takes this as an argument, or a changed constant would still get the old binary.
CHECKSUM = zlib.crc32(
    repr([item for item in globals().items() if isinstance(item[1], tl.constexpr)]).encode()
)
