"""What a row of logits can be."""

from enum import IntEnum


class Verdict(IntEnum):
    """Ordered by severity. From EMPTY up, the row's token must not be used."""

    HEALTHY = 0
    DAMAGED = 1  # A few NaNs, which now have probability 0.
    EMPTY = 2  # The model is fine, but masks ban every token.
    DEAD = 3  # The model's output is unusable.


def max_repairable_nans(vocab_size: int) -> int:
    """More NaN than 1% of the vocabulary is a lost shard or layer, not a few bad weights."""
    return max(1, vocab_size // 100)
