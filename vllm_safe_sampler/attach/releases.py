"""Where the tested releases differ. The rest of the package is written against the newest.

The table's stand-ins come first, then calls whose form has changed. Each names the releases that
need it, and goes when they have left the window. Importing this must not import vLLM.
"""

from __future__ import annotations

import inspect
from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch
    from fastapi import FastAPI
    from vllm.config import VllmConfig
    from vllm.v1.core.encoder_cache_manager import EncoderCacheManager
    from vllm.v1.core.kv_cache_coordinator import KVCacheCoordinator
    from vllm.v1.core.kv_cache_utils import KVCacheBlock
    from vllm.v1.engine import EngineCoreOutput
    from vllm.v1.engine.async_llm import AsyncLLM
    from vllm.v1.request import Request
    from vllm.v1.worker.gpu.spec_decode.draft_logits import DraftLogitsCache

# For an attribute, a mapping and a class of a feature that an older release does not have.
NONE = None
EMPTY: dict[Any, Any] = {}
PlainObject = object
# Up to 0.33, every request's prompt logprobs start at its first token.
ZERO_FOR_EVERY_SLOT: dict[int, int] = defaultdict(int)


class Alias:
    """An attribute under its older name. An instance that has the newer one keeps that."""

    def __init__(self, older_name: str) -> None:
        self._older_name = older_name

    def __get__(self, instance: object, owner: type) -> Any:
        return self if instance is None else getattr(instance, self._older_name)


SLOTS_FROM_LRU = Alias("_lru")  # Up to 0.32.


def kernel_parameters(layer: torch.nn.Module) -> dict[str, torch.nn.Parameter]:
    """Up to 0.33, a layer keeps no retired parameters."""
    return dict(layer.named_parameters(recurse=False))


def evict_encoder_output(manager: EncoderCacheManager, mm_hash: str, *, report: bool) -> None:
    """Up to 0.35, only an allocation evicts, starting with the first of the unused entries."""
    from types import SimpleNamespace

    manager.freeable.move_to_end(mm_hash, last=False)
    one_too_many = manager.num_free_slots + 1
    newcomer = SimpleNamespace(get_num_encoder_embeds=lambda _: one_too_many)
    manager.can_allocate(newcomer, 0, one_too_many, 0)


class EngineUnhealthyError(Exception):
    """Up to 0.34, vLLM has no readiness check. This and the next two provide 0.35's."""

    def __init__(self, message: str, reason: str, **details: object) -> None:
        super().__init__(message)
        self.reason, self.details = reason, details


async def check_health_generate(llm: AsyncLLM, timeout_s: float) -> None:
    import asyncio

    await llm.check_health()
    try:
        is_sleeping = await asyncio.wait_for(llm.is_sleeping(), timeout_s)
    except TimeoutError:
        raise EngineUnhealthyError("The engine did not answer", reason="probe_timeout") from None
    if is_sleeping:
        raise EngineUnhealthyError("The engine is sleeping or paused", reason="sleeping")


def provide_readiness_route(app: FastAPI) -> None:
    from starlette.responses import JSONResponse, Response
    from vllm.v1.engine import exceptions

    if exceptions.EngineUnhealthyError is not EngineUnhealthyError:
        return

    async def health_generate(timeout_s: float = 20) -> Any:
        try:
            if (client := app.state.engine_client) is not None:  # A render server has none.
                await client.check_health_generate(timeout_s)
            return Response()
        except exceptions.EngineDeadError:
            why: dict[str, object] = {"reason": "engine_dead"}
        except EngineUnhealthyError as error:
            why = {"reason": error.reason, "message": str(error), **error.details}
        return JSONResponse({"status": "not_ready", **why}, status_code=503)

    app.add_api_route("/health_generate", health_generate, response_model=None)


def why_v1_runner(config: VllmConfig) -> str | None:
    """Up to 0.33, vLLM falls back to its V1 model runner, whose sampler we do not guard."""
    from vllm import envs

    if getattr(config, "use_v2_model_runner", True):
        return None
    if envs.VLLM_USE_V2_MODEL_RUNNER is not None:
        return "VLLM_USE_V2_MODEL_RUNNER=0"
    features = config._get_v2_model_runner_unsupported_features()
    return ", ".join(features) or "this platform or model (VLLM_USE_V2_MODEL_RUNNER=1 overrides it)"


def explain_to_rust(output: EngineCoreOutput, is_bad_request: bool) -> None:
    """The Rust frontend shows only this field, which is there from 0.33, and not `stop_reason`."""
    if hasattr(output, "error"):
        from vllm.outputs import RequestError

        code = "validation_error" if is_bad_request else "server_error"
        output.error = RequestError(code, output.stop_reason)


def cached_blocks(
    coordinator: KVCacheCoordinator, request: Request
) -> Sequence[Sequence[KVCacheBlock]]:
    """For each KV cache group. From 0.35, the lookup also wants the request's length."""
    lookup = coordinator.find_longest_cache_hit
    wants_length = "num_request_tokens" in inspect.signature(lookup).parameters
    length = {"num_request_tokens": request.num_tokens} if wants_length else {}
    return lookup(request.block_hashes, request.num_tokens, **length)[0]


def draft_logits_by_slot(
    draft_logits: DraftLogitsCache | torch.Tensor, slots: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """All draft logits, and the index of each slot in them. Up to 0.33 they are a bare tensor."""
    import torch

    if isinstance(draft_logits, torch.Tensor):
        return draft_logits, slots
    mapping = draft_logits.row_mapping
    return draft_logits.values, slots if mapping is None else mapping[slots]


def verified_drafts_parameter(verify: inspect.Signature) -> str:
    """0.32 and 0.33 pass `_verify` the draft tokens twice, and accept or reject the second."""
    second = "verify_draft_sampled"
    return second if second in verify.parameters else "draft_sampled"


def without_quantisation(activation: torch.nn.Module) -> torch.nn.Module:
    """From 0.35, the transformers backend wraps it, to quantise for the next layer in one go."""
    is_wrapped = type(activation).__name__ == "ActAndMulQuant"
    return activation.get_submodule("act") if is_wrapped else activation


def lora_defers_bias() -> bool:
    """From 0.36, a platform may have LoRA layers add their bias outside the kernel."""
    from vllm.platforms import current_platform

    can_defer = hasattr(type(current_platform), "defer_lora_linear_bias")
    return can_defer and current_platform.defer_lora_linear_bias()
