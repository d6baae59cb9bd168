"""What the engine requests behind one HTTP reply have to tell its client."""

from contextvars import ContextVar
from dataclasses import dataclass, field

from vllm_safe_sampler.contract.reports import Mark


@dataclass
class Reply:
    # By the caller's request id, and the index among that request's `n`.
    marks: dict[tuple[str, int], Mark | None] = field(default_factory=dict)
    marked: bool = False
    error: str | None = None  # The name of the first.


current_reply: ContextVar[Reply | None] = ContextVar("safe_sampler_reply", default=None)
