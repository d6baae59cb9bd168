"""Which requests can be computed again, with the same result and no harm to the engine."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.request import Request


def can_replay(request: Request, config: VllmConfig) -> bool:
    model, adapter = config.model_config, request.lora_request
    return not (
        # A probe would need audio or an image.
        model.is_encoder_decoder
        # A prefill then leaves most of its rows uncomputed.
        or config.cache_config.kv_sharing_fast_prefill
        # Its store expects a client for every request's routed experts.
        or (config.aux_output_config and config.aux_output_config.enabled)
        # Input that streams in is mixed with the output.
        or request.resumable
        # vLLM would read it from disk again, where it may have changed.
        or (adapter and adapter.load_inplace)
        or (request.mm_features and not _keeps_media(request, config))
    )


def _keeps_media(request: Request, config: VllmConfig) -> bool:
    """Shared memory and encoder connectors hold images only for as long as their request runs."""
    in_shared_memory = config.model_config.multimodal_config.mm_processor_cache_type == "shm"
    is_here = all(item.data is not None for item in request.mm_features)
    return is_here and not in_shared_memory and config.ec_transfer_config is None
