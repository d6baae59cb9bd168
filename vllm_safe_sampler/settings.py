"""The settings. They live in the environment, so that child processes inherit them."""

import contextlib
import os
from enum import StrEnum

import vllm_safe_sampler

PREFIX = "SAFE_SAMPLER_"
POLICY = f"{PREFIX}POLICY"
NO_GPU = f"{PREFIX}NO_GPU"
FUSED_GPU = f"{PREFIX}FUSED_GPU"
FLOAT16 = f"{PREFIX}FLOAT16"
AUDIT = f"{PREFIX}AUDIT"

_YES, _NO = ("1", "true", "yes", "on"), ("0", "false", "no", "off", "")


class Policy(StrEnum):
    REPAIR = "repair"
    STRICT = "strict"
    OBSERVE = "observe"
    OFF = "off"


def policy() -> Policy:
    return parse_policy(os.environ.get(POLICY, ""))


def parse_policy(text: str) -> Policy:
    try:
        return Policy(text.strip().lower() or Policy.REPAIR)
    except ValueError:
        choices = ", ".join(Policy)
        raise ValueError(f"{POLICY} must be one of {choices}; got {text!r}") from None


def is_on() -> bool:
    """Never raises: vLLM swallows errors from a plugin's import and would start unprotected."""
    return _read(POLICY) != Policy.OFF


def only_observes() -> bool:
    return _read(POLICY) == Policy.OBSERVE


def no_gpu() -> bool:
    return _switch(NO_GPU)


def wants_no_gpu() -> bool:
    """As `no_gpu`, for callers whose errors vLLM would swallow."""
    return _read(NO_GPU) in _YES


def fused_on_gpu() -> bool:
    return _switch(FUSED_GPU)


def safe_float16() -> bool:
    """Never raises, as `wants_no_gpu`. `current` refuses a bad value."""
    return _read(FLOAT16) in _YES


def audit_fraction() -> float:
    text = _read(AUDIT)
    with contextlib.suppress(ValueError):
        fraction = float(text.removesuffix("%")) if audits() else 0.0
        fraction /= 100 if text.endswith("%") else 1
        if 0 <= fraction <= 1:
            return fraction
    raise ValueError(
        f"{AUDIT} must be a fraction from 0 to 1, such as 0.01 or 1%; got {os.environ[AUDIT]!r}"
    )


def audits() -> bool:
    """Never raises, as `wants_no_gpu`."""
    return _read(AUDIT).strip("0.%") not in _NO


def checks_gpu_syncs() -> bool:
    """vLLM's own variable."""
    return bool(_read("VLLM_GPU_SYNC_CHECK"))


def current() -> dict[str, str]:
    """Every setting as another node must have it, defaults spelled out to beat that node's own."""
    switches = {name: str(int(_switch(name))) for name in (NO_GPU, FUSED_GPU, FLOAT16)}
    return {POLICY: policy().value, AUDIT: str(audit_fraction()), **switches}


def identity() -> str:
    """What every process of one deployment must agree on."""
    scaled = " and --safe-float16" if safe_float16() else ""
    return f"version {vllm_safe_sampler.__version__} with policy {policy()}{scaled}"


def _switch(name: str) -> bool:
    value = _read(name)
    if value not in _YES + _NO:
        raise ValueError(f"{name} must be 1 or 0; got {os.environ[name]!r}")
    return value in _YES


def _read(name: str) -> str:
    return os.environ.get(name, "").strip().lower()
