"""Reaches into an engine in this process, since a call to its workers would cancel audits."""

import contextlib
from collections import Counter

TEXT = "A prompt that fills two blocks, and a bit more"


def core(llm):
    return llm.llm_engine.engine_core.engine_core


def runner(llm):
    return core(llm).model_executor.driver_worker.worker.model_runner


def settle(llm):
    """Such an engine has no loop of its own."""
    while core(llm).scheduler.has_requests() or core(llm).batch_queue:
        llm.llm_engine.engine_core.get_output()


def zero_the_cache(llm):
    for layer in runner(llm).compilation_config.static_forward_context.values():
        cache = getattr(layer, "kv_cache", ())
        for tensor in cache if isinstance(cache, list | tuple) else [cache]:
            tensor.zero_()


def counts(llm):
    import vllm_safe_sampler

    vllm_safe_sampler.stats(llm)
    totals = llm.llm_engine.output_processor.metrics.totals
    return Counter({str(name): count for name, count in totals.items()})


@contextlib.contextmanager
def counted(llm, **expected):
    """Exactly these counts grow, such as `match=1`, and no other."""
    settle(llm)
    before = counts(llm)
    yield
    settle(llm)
    assert (grown := counts(llm) - before) == Counter(expected), grown
