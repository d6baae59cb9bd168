"""Keeps NaN logits and impossible constraints from crashing vLLM or passing as an answer.

Importing the package arms it. It imports neither torch nor vLLM.
"""

import pkgutil
from typing import Any

__version__ = "0.1.0"

from vllm_safe_sampler import hooks

_PUBLIC_MODULES = {
    "Verdict": "verdict",
    "sample": "sampling.standalone",
    "sanitize_probs": "sampling.probs",
    "safe_multinomial": "sampling.probs",
    "DeadRowsError": "sampling.probs",
    "RepairedRowsWarning": "sampling.probs",
    "safe_generate": "sampling.generation",
    "SafeSampler": "worker.sampler",
    "FailedRequestsError": "frontend.offline",
    "stats": "frontend.offline",
}
__all__ = list(_PUBLIC_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _PUBLIC_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return pkgutil.resolve_name(f"{__name__}.{_PUBLIC_MODULES[name]}:{name}")


hooks.arm()
