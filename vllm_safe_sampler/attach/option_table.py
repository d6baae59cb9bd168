"""The table's second half: what only a server with some option needs from vLLM.

If one of these names moves, start-up stops for that option, and every other server runs on.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING

from vllm_safe_sampler.attach import releases
from vllm_safe_sampler.attach.needs import Need, Table

if TYPE_CHECKING:
    from vllm.config import VllmConfig

BEAM_HOOK = Need("to_beam_search_params()", hook="frontend.admission.beam_search:check")

_SPECULATION: Table = {
    "vllm.v1.worker.gpu.spec_decode.rejection_sampler:RejectionSampler": [
        "__call__(logits, input_batch)",
        "_verify(draft_logits=, draft_sampled=, expanded_idx_mapping=, expanded_local_pos=)",
    ],
    "vllm.v1.worker.gpu.spec_decode.draft_logits:DraftLogitsCache": [
        Need("values", since="0.34"),
        Need("row_mapping", since="0.34"),
    ],
}

_LORA: Table = {
    "vllm.lora.worker_manager:WorkerLoRAManager": [
        *("_load_adapter(lora_request)", "list_adapters()"),
    ],
    "vllm.lora.lora_model:LoRAModel": ["loras", Need("modules_to_save", since="0.31", stand_in={})],
    "vllm.lora.request:LoRARequest": ["lora_name", "lora_int_id"],
}

_MULTIMODAL: Table = {
    "vllm.v1.core.encoder_cache_manager:EncoderCacheManager": [
        "freeable",
        Need("_evict(mm_hash, report=)", since="0.36", stand_in=releases.evict_encoder_output),
    ],
    "vllm.multimodal.inputs:MultiModalFeatureSpec": ["identifier"],
    "vllm.entrypoints.speech_to_text.transcription.protocol:TranscriptionRequest": [BEAM_HOOK],
    "vllm.entrypoints.speech_to_text.translation.protocol:TranslationRequest": [BEAM_HOOK],
}

_KV_CONNECTOR: Table = {
    "vllm.distributed.kv_transfer.kv_connector.v1.base:KVConnectorBase_V1": [
        "get_num_new_matched_tokens(request, num_computed_tokens)",
    ],
    "vllm.v1.engine.async_llm:AsyncLLM": [
        Need(
            "notify_kv_transfer_request_rejected(request_id, kv_transfer_params)",
            hook="frontend.admission:notify_rejected",
        ),
    ],
}

_ROUTED_EXPERTS: Table = {
    "vllm.v1.core.sched.scheduler:Scheduler": [
        Need("_handle_blocked_waiting_request(request)", since="0.31"),
    ],
    "vllm.distributed.aux_output_connector.worker": [
        Need("_ObjectRun", since="0.36", stand_in=object),
    ],
    "vllm.distributed.aux_output_connector.worker:PendingAuxOutput": [
        Need("connector", since="0.31"),
        Need("runs", since="0.36", stand_in={}),
        Need("kept_rows()", since="0.36"),
    ],
    "vllm.distributed.aux_output_connector.worker:_ObjectRun": [
        Need("add(token_start, rows)", since="0.36"),
    ],
    "vllm.distributed.aux_output_connector.worker:InlineAuxOutputWorkerConnector": [
        *(Need(name, since="0.36") for name in ("_lock", "_store", "_requests")),
    ],
    "vllm.distributed.aux_output_connector.worker:_WorkerRequestState": [
        Need("aux_output_keys", since="0.31"),
    ],
    "vllm.distributed.aux_output_connector.store:BlockObject": [
        *(Need(name, since="0.31") for name in ("key", "payload")),
    ],
    "vllm.distributed.aux_output_connector.store:BlockObjectStore": [
        *(Need(name, since="0.31") for name in ("put(objects)", "_arena", "object_nbytes")),
        Need("_slots", since="0.33", stand_in=releases.Alias("_lru")),
    ],
}

_POOLING: Table = {
    "vllm.config.model:ModelConfig": ["get_pooling_task(supported_tasks)"],
    "vllm.v1.worker.gpu.model_runner:GPUModelRunner": ["pool()", "pooling_runner"],
    "vllm.v1.worker.gpu.pool.pooling_runner:PoolingRunner": ["late_interaction_runner"],
    "vllm.v1.pool.late_interaction_runner:LateInteractionRunner": [
        "postprocess_pooler_output(raw_pooler_output, pooling_params, req_ids, finished_mask)",
        *(
            "on_requests_finished(finished_req_ids)",
            "_doc_query_keys",
            "_query_uses",
            "_query_cache",
        ),
    ],
    "vllm.v1.worker.gpu.async_utils:AsyncPoolingOutput": ["get_output()"],
    "vllm.v1.outputs:ModelRunnerOutput": ["pooler_output"],
    "vllm.v1.engine:EngineCoreOutput": ["pooling_output"],
    "vllm.v1.engine.output_processor:RequestState": ["_new_pooling_output()"],
    "vllm.pooling_params:PoolingParams": [
        "task",
        "skip_reading_prefix_cache",
        "late_interaction_params",
    ],
    "vllm.v1.engine.async_llm:AsyncLLM": [
        Need("encode(prompt, pooling_params, request_id)", hook="pooling.serving:encode"),
    ],
    "vllm.entrypoints.pooling.base.serving:PoolingBaseServing": [
        Need("_init_ctx()", hook="pooling.serving:note_batch"),
    ],
    "vllm.entrypoints.pooling.types | vllm.entrypoints.pooling.typing:PoolingServeContext": [
        *("request", "n_queries", "chunked_embedding_metadata"),
    ],
    "vllm.utils.serial_utils": ["EMBED_DTYPES"],
    "vllm.entrypoints.pooling.offline:PoolingOfflineMixin": [
        Need(f"{name}()", hook="pooling.offline:raise_after_batch")
        for name in ("encode", "embed", "classify", "score")
    ],
}

# Each option's name in messages, its names in vLLM, and whether a configuration has it.
OPTIONS: dict[str, tuple[Table, Callable[["VllmConfig"], object]]] = {
    "--speculative-config": (_SPECULATION, lambda config: config.speculative_config),
    "--enable-lora": (_LORA, lambda config: config.lora_config),
    "--kv-transfer-config": (_KV_CONNECTOR, lambda config: config.kv_transfer_config),
    "--enable-return-routed-experts": (
        _ROUTED_EXPERTS,
        lambda config: config.aux_output_config and config.aux_output_config.enabled,
    ),
    "a pooling model": (_POOLING, lambda config: config.model_config.runner_type == "pooling"),
    "a multimodal model": (_MULTIMODAL, lambda config: config.model_config.is_multimodal_model),
}
