"""Times calls side by side."""

import math
import time
from collections.abc import Callable
from typing import Any

import torch

_BURST_SECONDS = 0.002
_MIN_ROUNDS = 2


def race(
    calls: dict[str, Callable[[int], Any]], device: str, steps: int = 1, seconds: float = 0.4
) -> dict[str, float]:
    """Seconds for each call: the best of several rounds, in which the calls take turns.

    A round averages whole cycles of `call(step)` over `steps` steps, so that no call is timed on
    its luckiest input alone. Each call gets about `seconds` in all.
    """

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
    total = max(rounds.values())
    for turn in range(total):
        for name, call in calls.items():
            if turn * rounds[name] % total < rounds[name]:  # Slow calls' turns are spread out.
                best[name] = min(best[name], timed(call, counts[name]))
    return best
