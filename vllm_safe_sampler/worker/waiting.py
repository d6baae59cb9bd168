"""The two places where a step waits for the device on purpose."""

import contextlib

from vllm_safe_sampler import settings


def allowed_to_wait() -> contextlib.AbstractContextManager[object]:
    """Or VLLM_GPU_SYNC_CHECK=error would kill the engine for it."""
    if not settings.checks_gpu_syncs():
        return contextlib.nullcontext()
    # Not at the top: only a server with that variable needs this name of vLLM's.
    from vllm.utils.gpu_sync_debug import gpu_sync_allowed

    return gpu_sync_allowed()
