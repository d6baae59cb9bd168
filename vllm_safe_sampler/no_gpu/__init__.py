"""`--no-gpu`: vLLM's GPU runner and sampler on CPU tensors, under Triton's interpreter."""

import os
from collections.abc import Callable
from typing import Any

from vllm_safe_sampler import settings

_DEFAULTS = {
    "kv_cache_memory_bytes": 256 << 20,
    "max_model_len": -1,  # The longest that fits the cache.
    "max_num_seqs": 16,
    "block_size": 16,
}


def platform_plugin() -> str | None:
    """vLLM's platform entry point. It runs while `vllm.platforms` is resolving."""
    if not settings.wants_no_gpu():
        return None
    os.environ["TRITON_INTERPRET"] = "1"
    # Binding threads to cores needs the compiled ops of vLLM's CPU build.
    os.environ["VLLM_CPU_OMP_THREADS_BIND"] = "nobind"
    return f"{__name__}.platform.NoGpuPlatform"


def choose_platform(stock: Callable[[], str]) -> str | None:
    """For where the entry point is filtered out, or the package was shipped without one."""
    return platform_plugin()


def small_defaults(stock: Callable[..., Any], engine_args: Any, *args: Any, **kwargs: Any) -> Any:
    engine_args.enforce_eager = True
    if engine_args.dtype == "auto":
        engine_args.dtype = "float32"  # Most CPUs emulate 16-bit arithmetic.
    for name, value in _DEFAULTS.items():
        if getattr(engine_args, name) is None:
            setattr(engine_args, name, value)
    return stock(engine_args, *args, **kwargs)


def suggest_no_gpu(stock: Callable[..., None], config: Any) -> None:
    try:
        stock(config)
    except RuntimeError as error:
        raise RuntimeError(
            "vLLM found no GPU. To try it on the CPU, pass --no-gpu to a vllm_safe_sampler "
            f"command, or set {settings.NO_GPU}=1."
        ) from error
