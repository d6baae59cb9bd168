"""How far two runs' scores are apart, and how far rounding alone takes them on this replica."""

import math
import statistics
from collections import deque

import numpy as np

WINDOW = 32  # Output positions. Wrong KV shifts many of them, and rounding averages out.
# In nats. Nobody could tell a gap below the first, and no dtype rounds as badly as the second.
HARMLESS, BROKEN = 0.005, 1.0
_LOWEST_SCORE = -1e4  # So that two of -inf are equal.


class Gap:
    """Between two runs' scores: their mean difference, in the window where that is largest."""

    def __init__(self, first: np.ndarray, second: np.ndarray, temperature: float = 1.0) -> None:
        differences = np.abs(first.clip(_LOWEST_SCORE) - second.clip(_LOWEST_SCORE))
        # A low temperature magnifies rounding as much as it does a fault.
        self._by_position = differences.mean(axis=1, dtype=np.float64) * temperature
        self.length = min(WINDOW, len(first))
        self._by_window = np.convolve(self._by_position, np.ones(self.length), "valid")
        self._by_window /= self.length
        start = int(self._by_window.argmax())
        self.window, self.size = slice(start, start + self.length), float(self._by_window[start])
        # How many times the noise it must be. A mean of fewer numbers varies more, and the scores
        # of one position share much of their rounding. A lone position may sit on a knife's edge.
        self.margin = 1.5 + 6 / math.sqrt(self.length * min(first.shape[1], 4))
        self.margin += WINDOW / self.length**2

    def exceeds(self, noise: float) -> bool:
        return self.size > self.margin * noise

    def first_position(self, noise: float) -> int:
        """Where the runs begin to differ, if it `exceeds` that noise."""
        limit = self.margin * noise
        start = int((self._by_window > limit).argmax())
        gaps = self._by_position[start : start + self.length]
        return start + int((gaps >= min(gaps.max(), 2 * limit)).argmax())


class Noise:
    """The gap that this replica shows with no fault."""

    def __init__(self, epsilon: float) -> None:
        """`epsilon` is that of the model's dtype."""
        self.probed: float | None = None
        self._recent: deque[float] = deque(maxlen=256)
        self._most_from_clients = 32 * epsilon

    def note(self, gap: Gap) -> None:
        """Of a client's request. Large batches may round in ways that a probe does not."""
        if gap.length >= WINDOW // 2:
            self._recent.append(gap.size)

    def level(self) -> float:
        """Clients cannot take it below that of the probes, nor far above."""
        typical = min(statistics.median(self._recent or [0]), self._most_from_clients)
        return max(HARMLESS, self.probed or 0, typical)


def noise_of_request(level: float, between_clean_runs: float) -> float:
    """Some prompts, such as one token many times over, magnify rounding several times."""
    # Two runs that round alike say nothing about that, so such a prompt is assumed.
    return 4 * level if between_clean_runs < level / 4 else max(level, between_clean_runs)
