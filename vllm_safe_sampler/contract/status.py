"""What a rank tells its engine when asked, and an engine its API servers."""

from typing import NamedTuple

from vllm_safe_sampler.contract.audits import Audit


class WeightsStatus(NamedTuple):
    version: int  # Grows whenever the weights may have changed.
    can_run: bool  # They are neither asleep nor being updated.
    num_findings: int


class KVCacheOrigin(NamedTuple):
    """One rank's look at a request's KV cache."""

    device: str
    num_read: int  # Layers.
    num_unread: int
    # Of the first value that is not finite, if there is one.
    depth: tuple[int, int] | None = None  # Pipeline stage, and place among that stage's layers.
    layer: str = ""
    position: int = 0


class EngineStatus(NamedTuple):
    identity: str
    weights_version: int
    can_run: bool
    num_findings: int
    is_tried: bool  # A canary has had its chance on these weights.
    fails_canary: bool
    audits: list[tuple[Audit, int]]  # Each result since the last status, and how often.
