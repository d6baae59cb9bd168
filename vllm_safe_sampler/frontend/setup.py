"""The frontend's hooks that hold under every policy. They set up what counts and what acts."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from vllm import envs
from vllm.usage.usage_lib import UsageContext

from vllm_safe_sampler import settings
from vllm_safe_sampler.attach.seams import UnprotectedError, adopt
from vllm_safe_sampler.frontend.admission.transport import Destination
from vllm_safe_sampler.frontend.canary import Canary
from vllm_safe_sampler.frontend.engines import engine_ranks, engine_status
from vllm_safe_sampler.frontend.observer import ObservingOutputProcessor
from vllm_safe_sampler.frontend.outputs import SafeOutputProcessor

if TYPE_CHECKING:
    from fastapi import FastAPI
    from vllm.v1.engine.async_llm import AsyncLLM
    from vllm.v1.engine.llm_engine import LLMEngine
    from vllm.v1.engine.output_processor import OutputProcessor

_SERVERS = (UsageContext.OPENAI_API_SERVER, UsageContext.OPENAI_BATCH_RUNNER)


def output_processor(
    stock: Callable[..., None], processor: OutputProcessor, *args: Any, **kwargs: Any
) -> None:
    if envs.VLLM_USE_RUST_FRONTEND:
        raise UnprotectedError("VLLM_USE_RUST_FRONTEND is set, but this frontend is Python's")
    stock(processor, *args, **kwargs)
    if settings.only_observes():
        adopt(processor, ObservingOutputProcessor).set_up()
    else:
        adopt(processor, SafeOutputProcessor).set_up()


def llm_engine(stock: Callable[..., None], engine: LLMEngine, *args: Any, **kwargs: Any) -> None:
    stock(engine, *args, **kwargs)
    _introduce(engine, [engine.vllm_config.parallel_config.data_parallel_index])


def async_llm(stock: Callable[..., None], llm: AsyncLLM, *args: Any, **kwargs: Any) -> None:
    stock(llm, *args, **kwargs)
    _introduce(llm, engine_ranks(llm))
    llm.safe_sampler_engines_checked = False
    if not settings.only_observes():
        llm.safe_sampler_canary = Canary(llm)
        llm.output_processor.on_model_error = llm.safe_sampler_canary.suspect
        arguments = inspect.signature(stock).bind(llm, *args, **kwargs).arguments
        llm.output_processor.callers_see_marks = arguments.get("usage_context") not in _SERVERS


async def check_engines(stock: Callable[..., Any], llm: AsyncLLM) -> Any:
    """Hooks the server's first call to its engines, which other machines may have started."""
    if not llm.safe_sampler_engines_checked:
        for rank in engine_ranks(llm):
            try:
                theirs = (await engine_status(llm, rank)).identity
            except Exception as error:
                raise UnprotectedError(f"engine {rank} runs without it ({error})") from error
            if theirs != settings.identity():
                raise UnprotectedError(f"engine {rank} runs {theirs}, not {settings.identity()}")
        llm.safe_sampler_engines_checked = True
    return await stock(llm)


def app(stock: Callable[..., None], app: FastAPI) -> None:
    """Hooks a step before vLLM adds its middleware, so that ours sees bodies uncompressed."""
    from vllm_safe_sampler.frontend import middleware, scrapes

    stock(app)
    app.add_middleware(scrapes.FreshGauges)
    if not settings.only_observes():
        middleware.add_to(app)


def _introduce(engine: LLMEngine | AsyncLLM, ranks: list[int]) -> None:
    """vLLM tells its output processor neither the model nor the engines."""
    processor = engine.output_processor
    processor.metrics.model_name = engine.model_config.served_model_name
    processor.metrics.set_engines(ranks)
    if isinstance(processor, ObservingOutputProcessor):
        processor.destination = Destination.of(engine)
