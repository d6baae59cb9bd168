"""`--safe-float16`: runs the residual stream and the MLPs at a fraction of their size.

A norm does not care about the scale of its input, so the logits stay the same.
"""

FLAG = "--safe-float16"
# A power of two, so that scaling rounds nothing. A larger one would cost small values their digits.
HEADROOM = 64


class CannotScaleError(ValueError):
    """Stops a start-up that would serve wrong logits, or without the headroom asked for."""

    def __str__(self) -> str:
        return f"{FLAG} cannot be used: {self.args[0]}."
