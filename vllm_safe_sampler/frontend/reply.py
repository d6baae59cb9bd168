"""What the engine requests behind one HTTP reply have to tell its client."""

from collections.abc import AsyncIterator, Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from vllm_safe_sampler.contract.reports import Mark, total_mark

if TYPE_CHECKING:
    from vllm.outputs import RequestOutput
    from vllm.sampling_params import SamplingParams
    from vllm.v1.engine.async_llm import AsyncLLM

    from vllm_safe_sampler.frontend.errors import FaultError


@dataclass
class Reply:
    # A route numbers its choices in the order in which it asks for them.
    num_choices: int = 0
    first_choices: dict[str, int] = field(default_factory=dict)  # By the route's request id.
    marks: dict[int, Mark] = field(default_factory=dict)  # By choice.
    is_beam_search: bool = False  # Then requests are steps, which the choices share.
    error: "FaultError | None" = None  # The first.

    def add_choices(self, request_id: str, count: int) -> None:
        self.first_choices[request_id] = self.num_choices
        self.num_choices += count

    def mark(self, choice: int | None = None) -> Mark | None:
        """Of one choice, or of the whole reply."""
        if choice is None or self.is_beam_search:
            return total_mark(self.marks.values())
        return self.marks.get(choice)


current_reply: ContextVar[Reply | None] = ContextVar("safe_sampler_reply", default=None)


def number_choices(
    stock: Callable[..., AsyncIterator["RequestOutput"]],
    llm: "AsyncLLM",
    prompt: object,
    sampling_params: "SamplingParams",
    request_id: str,
    *args: Any,
    **kwargs: Any,
) -> AsyncIterator["RequestOutput"]:
    """Hooks `generate`, and hands out its generator as it is, so that a token pays nothing."""
    if reply := current_reply.get():
        reply.add_choices(request_id, sampling_params.n)
    return stock(llm, prompt, sampling_params, request_id, *args, **kwargs)
