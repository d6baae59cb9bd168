"""An engine inside the test process: once vLLM is imported, it starts in seconds."""

import contextlib
import json
import os
import sys
from unittest import mock

from scripts.harness.engine_options import FOR_TESTS, as_keywords
from scripts.harness.server import FAULTS, ON_WORKERS


@contextlib.contextmanager
def engine(model, policy="repair", **options):
    sys.path.append(ON_WORKERS)
    env = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "SAFE_SAMPLER_POLICY": policy}
    # vLLM's CPU platform writes variables that would leak into later servers.
    with mock.patch.dict(os.environ, env):
        from vllm import LLM
        from vllm.utils import gpu_sync_debug
        from vllm.v1.attention.selector import _cached_get_attn_backend

        from vllm_safe_sampler.attach import hooks

        hooks.arm()  # vLLM loads plugins once a process, and the first engine may have been `off`.
        _cached_get_attn_backend.cache_clear()  # Choosing it is what installs torch attention.
        gpu_sync_debug._sync_check_enabled = False  # An earlier engine's would forbid the warm-up.
        options = {"kv_cache_memory_bytes": 4 << 20, **as_keywords(FOR_TESTS), **options}
        llm = LLM(model, worker_extension_cls=FAULTS, **options)
        try:
            yield llm
        finally:
            llm.llm_engine.engine_core.shutdown()
            sys.path.remove(ON_WORKERS)


@contextlib.contextmanager
def fault(llm, kind, **options):
    llm.collective_rpc("plant", args=(json.dumps({"kind": kind, **options}),))
    try:
        yield
    finally:
        llm.collective_rpc("cure")


def generate(llm, prompts, max_tokens=6, lora_request=None, **params):
    """The first completion of each prompt, greedy unless `params` say otherwise."""
    from vllm import SamplingParams

    params = SamplingParams(**{"temperature": 0, "max_tokens": max_tokens, **params})
    outputs = llm.generate(prompts, params, use_tqdm=False, lora_request=lora_request)
    return [output.outputs[0] for output in outputs]
