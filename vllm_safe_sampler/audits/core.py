"""The engine core's part: it stops audits before anything may change, and takes offline ones."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np
from typing_extensions import override
from vllm.sampling_params import SamplingParams
from vllm.v1.engine.core import EngineCore
from vllm.v1.request import Request

from vllm_safe_sampler.attach.seams import adopt
from vllm_safe_sampler.audits.jobs import Case
from vllm_safe_sampler.audits.orders import Rollout, Scale
from vllm_safe_sampler.audits.scheduler import AuditingScheduler
from vllm_safe_sampler.audits.scope import can_replay
from vllm_safe_sampler.contract.audits import Audit, Skip, skipped
from vllm_safe_sampler.engine.core import SafeEngineCore

if TYPE_CHECKING:
    from vllm.v1.worker.worker_base import WorkerWrapperBase


def _score_on_worker(wrapper: WorkerWrapperBase) -> None:
    # Not at the top: the engine imports this module, and CPU workers must import that one last.
    from vllm_safe_sampler.audits.worker import ScoringRunner

    if wrapper.vllm_config.model_config.runner_type != "pooling":  # Which has no logprobs.
        adopt(wrapper.worker.model_runner, ScoringRunner)


def _after_cancelling(stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def method(core: AuditingEngineCore, *args: Any, **kwargs: Any) -> Any:
        core.scheduler.cancel_audits()
        return getattr(super(AuditingEngineCore, core), stock.__name__)(*args, **kwargs)

    return method


class AuditingEngineCore(SafeEngineCore):
    """vLLM decodes a frontend's arguments by a method's signature, so overrides keep its own."""

    scheduler: AuditingScheduler

    def set_up_audits(self, fraction: float) -> None:
        core = weakref.proxy(self)  # vLLM builds its hasher after its scheduler.
        scheduler = adopt(self.scheduler, AuditingScheduler)
        scheduler.set_up_audits(fraction, lambda: core.request_block_hasher)
        self.collective_rpc(_score_on_worker)

    @override
    @functools.wraps(EngineCore.collective_rpc)
    def collective_rpc(self, method: Any, *args: Any, **kwargs: Any) -> Any:
        """Trainers write weights this way, and put workers to sleep, where a step would crash."""
        if not str(method).startswith("safe_sampler_"):
            self.scheduler.cancel_audits()
        return super().collective_rpc(method, *args, **kwargs)

    # vLLM refuses this while any request holds a block.
    reset_prefix_cache = _after_cancelling(EngineCore.reset_prefix_cache)
    reset_encoder_cache = _after_cancelling(EngineCore.reset_encoder_cache)  # A rerun may need it.
    add_lora = _after_cancelling(EngineCore.add_lora)  # Another adapter may have to make room.
    remove_lora = _after_cancelling(EngineCore.remove_lora)

    def take_audit_news(self) -> list[tuple[Audit, int]]:
        return self.scheduler.aftermath.take_news()

    def audit_now(self, rollouts: list[Any]) -> Future[list[tuple[Any, ...]]]:
        if not self._status().can_run:
            raise RuntimeError("an engine that is asleep, paused or being updated cannot audit")
        adapters = self.model_executor.list_loras() if self.vllm_config.lora_config else set()
        cases = [
            self._case(rollout, adapters)
            for rollout in msgspec.convert(rollouts, list[Rollout | None])
        ]
        future: Future[list[tuple[Any, ...]]] = Future()

        def answer(audits: list[Audit]) -> None:
            found = iter(audits)
            future.set_result([tuple(next(found) if isinstance(it, Case) else it) for it in cases])

        self.scheduler.audit_now([case for case in cases if isinstance(case, Case)], answer)
        return future

    def _case(self, rollout: Rollout | None, loaded_adapters: set[int]) -> Case | Audit:
        """Or why there is none."""
        reason = Skip.UNSUPPORTED
        if rollout is not None:
            request = Request(
                rollout.request_id,
                rollout.prompt_token_ids,
                SamplingParams(),
                None,
                lora_request=rollout.adapter,
                cache_salt=rollout.cache_salt,
                block_hasher=self.request_block_hasher,
            )
            request.append_output_token_ids(rollout.output_token_ids)
            if rollout.adapter and rollout.adapter.lora_int_id not in loaded_adapters:
                reason = Skip.WEIGHTS
            elif can_replay(request, self.vllm_config):
                return Case(
                    request,
                    np.array(rollout.token_ids),
                    np.array(rollout.scores, np.float32),
                    rollout.began_at,
                    rollout.num_cached_tokens,
                    had_drafts=self.vllm_config.speculative_config is not None,
                    scale=Scale(rollout.temperature, rollout.is_logits),
                )
        self.scheduler.aftermath.count(skipped(reason))
        return skipped(reason)
