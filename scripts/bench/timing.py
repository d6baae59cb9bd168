"""Times calls side by side."""

import math
import sys
import time
from collections.abc import Callable
from typing import Any

import torch

_BURST_SECONDS = 0.002
_MIN_ROUNDS = 2
_ATTEMPTS = 5


def race(
    calls: dict[str, Callable[[int], Any]], device: str, steps: int = 1, seconds: float = 0.4
) -> dict[str, float]:
    """Seconds for each call: the best of several rounds, in which the calls take turns.

    A round averages whole cycles of `call(step)` over `steps` steps, so that no call is timed on
    its luckiest input alone. Each call gets about `seconds` in all.
    """
    for _ in range(_ATTEMPTS):
        best, stalls = _race_once(calls, device, steps, seconds)
        if device != "cpu" or sum(stalls) <= len(stalls) / 3:
            return best
        time.sleep(1)
    print("Other work is taking the cores: this row's times are unreliable.", file=sys.stderr)
    return best


def _threads_stall() -> bool:
    """Threads that have to share a core wait for the scheduler, however little there is to do."""
    ones = torch.ones(1 << 16, dtype=torch.int16)
    start = time.perf_counter()
    for _ in range(4):
        ones.amax()
    return time.perf_counter() - start > 0.001


def _race_once(
    calls: dict[str, Callable[[int], Any]], device: str, steps: int, seconds: float
) -> tuple[dict[str, float], list[bool]]:
    def timed(call: Callable[[int], Any], count: int) -> float:
        start = time.perf_counter()
        for step in range(count):
            call(step % steps)
        if device == "cuda":
            torch.cuda.synchronize()
        return (time.perf_counter() - start) / count

    counts, rounds, best = {}, {}, {}
    for name, call in calls.items():
        timed(call, 1)
        once = timed(call, 1)
        counts[name] = steps * math.ceil(_BURST_SECONDS / (once * steps))
        rounds[name] = max(_MIN_ROUNDS, round(seconds / (once * counts[name])))
        best[name] = math.inf
    total, stalls = max(rounds.values()), []
    for turn in range(total):
        stalls.append(_threads_stall())
        for name, call in calls.items():
            if turn * rounds[name] % total < rounds[name]:  # Slow calls' turns are spread out.
                best[name] = min(best[name], timed(call, counts[name]))
    return best, stalls
