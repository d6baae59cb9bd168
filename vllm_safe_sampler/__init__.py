"""Keeps NaN logits and impossible constraints from crashing vLLM or passing as an answer.

Importing the package arms it. It imports neither torch nor vLLM.
"""

import pkgutil
from typing import Any

__version__ = "0.1.0"

from vllm_safe_sampler.attach import hooks

_PUBLIC_MODULES = {
    "Verdict": "contract.verdict",
    "sample": "library.standalone",
    "sanitize_probs": "library.probs",
    "safe_multinomial": "library.probs",
    "DeadRowsError": "library.probs",
    "RepairedRowsWarning": "library.probs",
    "safe_generate": "library.generation",
    "guard_model": "library.guarded_model",
    "unguard_model": "library.guarded_model",
    "RowFault": "library.row_faults",
    "FailedRowsError": "library.row_faults",
    "SafeSampler": "worker.sampler",
    "FailedRequestsError": "frontend.offline",
    "stats": "frontend.queries",
    "check_weights": "frontend.queries",
    "audit": "audits.offline",
    "Audit": "contract.audits",
    "FaultError": "frontend.errors",
    "InvalidLogitsError": "frontend.errors",
    "InvalidOutputError": "frontend.errors",
    "InvalidParametersError": "frontend.errors",
    "NoAllowedTokenError": "frontend.errors",
}
__all__ = list(_PUBLIC_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _PUBLIC_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return pkgutil.resolve_name(f"{__name__}.{_PUBLIC_MODULES[name]}:{name}")


hooks.arm()
