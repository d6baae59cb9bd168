"""Notes on an output what `audit` must know of its request, which vLLM's outputs do not say."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypedDict

from typing_extensions import override
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine.output_processor import RequestState

from vllm_safe_sampler.attach.seams import adopt
from vllm_safe_sampler.worker.parameters import starts_processors

if TYPE_CHECKING:
    from vllm.outputs import CompletionOutput
    from vllm.v1.engine import EngineCoreRequest
    from vllm.v1.engine.output_processor import OutputProcessor


class Source(TypedDict):
    """A plain dict, so that a process without this package can unpickle the output."""

    began_at: float
    cache_salt: str | None
    temperature: float
    is_whole: bool  # The output holds all its tokens, and the prompt is no more than its ids.
    has_grammar: bool
    has_filters: bool
    has_processors: bool


def note_source(
    stock: Callable[..., None],
    processor: OutputProcessor,
    request: EngineCoreRequest,
    *args: Any,
    **kwargs: Any,
) -> None:
    stock(processor, request, *args, **kwargs)
    params, state = request.sampling_params, processor.request_states.get(request.request_id)
    if params is None or params.logprobs is None or state is None:
        return
    has_more = request.mm_features or request.prompt_embeds is not None or request.resumable
    adopt(state, _NotingState).source = Source(
        began_at=time.time(),
        cache_salt=request.cache_salt,
        temperature=params.temperature,
        is_whole=not has_more and params.output_kind != RequestOutputKind.DELTA,
        has_grammar=params.structured_outputs is not None,
        has_filters=params.top_k > 0 or params.top_p < 1 or params.min_p > 0,
        has_processors=starts_processors(params),
    )


def source_of(completion: CompletionOutput) -> Source | None:
    return vars(completion).get("safe_sampler_source")


class _NotingState(RequestState):
    source: Source

    @override
    def _new_completion_output(self, *args: Any, **kwargs: Any) -> CompletionOutput:
        output = super()._new_completion_output(*args, **kwargs)
        output.safe_sampler_source = self.source
        return output
