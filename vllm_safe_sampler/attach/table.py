"""Every class, function, signature and attribute that the guard needs from vLLM.

`option_table.py` has what only some options need.
`inspection.py` checks all of it before we serve, and `hooks.py` applies the hooks and stand-ins.
When a release leaves the window, delete each `since` that is no later than the new oldest one.
"""

from vllm_safe_sampler.attach import releases
from vllm_safe_sampler.attach.needs import FUSED_SAMPLING, Need, Table, placed, speedup
from vllm_safe_sampler.attach.option_table import BEAM_HOOK, OPTIONS

OLDEST, NEWEST = "0.29", "0.36"
TESTED_RELEASES = f"{OLDEST} to {NEWEST}"

_START_UP: Table = {
    "vllm.envs": [
        "VLLM_RAISE_ON_LOGIT_NANS",
        "VLLM_USE_RUST_FRONTEND",
        speedup("VLLM_BATCH_INVARIANT"),
    ],
    "vllm.engine.arg_utils:EngineArgs": [
        Need("create_engine_config()", hook="engine.startup:create_engine_config"),
    ],
    "vllm.config.device:DeviceConfig": [
        Need("__post_init__()", hook="no_gpu:suggest_no_gpu", only_for="the hint at --no-gpu")
    ],
    "vllm.config.vllm:VllmConfig": [
        *("model_config", "parallel_config", "kv_transfer_config", "ec_transfer_config"),
        *("speculative_config", "lora_config"),
        Need("aux_output_config", since="0.31", stand_in=None),
        Need("watermark_config", since="0.30", stand_in=None, only_for=FUSED_SAMPLING),
    ],
    "vllm.config.model:ModelConfig": [
        *("dtype", "head_dtype", "runner_type", "max_model_len", "logits_processors"),
        *("is_multimodal_model", "is_encoder_decoder", "served_model_name", "get_vocab_size()"),
        Need("masked_token_ids", since="0.35", stand_in=None),
        *map(speedup, ("use_fp64_gumbel", "return_sampling_mask")),
    ],
    "vllm.config.parallel:ParallelConfig": [
        *("distributed_executor_backend", "world_size", "data_parallel_index"),
    ],
    "vllm.v1.engine.core:EngineCore": [
        Need("_initialize_kv_caches(vllm_config)", hook="engine.startup:protect_workers"),
        *("scheduler", "model_executor", "collective_rpc(method, timeout, args)"),
        *("reset_prefix_cache()", "is_sleeping()"),
    ],
    "vllm.v1.executor.abstract:Executor": ["is_sleeping"],
    "vllm.platforms": ["current_platform"],
    "vllm.platforms.interface:Platform": ["supported_dtypes", "is_cpu()"],
}

_WORKER: Table = {
    "vllm.v1.worker.gpu_worker:Worker": [
        *("model_runner", "_weight_update_active", "sleep(level)", "finish_weight_update()"),
        *("initialize_from_config(kv_cache_config)", "wake_up(tags)"),
    ],
    "vllm.v1.worker.gpu.model_runner:GPUModelRunner": [
        *("load_model()", "reload_weights()", "get_model()", "get_draft_model()"),
        *("add_requests(scheduler_output)", "sample_tokens(grammar_output)"),
        *("sampler", "rejection_sampler", "structured_outputs_worker", "prompt_logprobs_worker"),
        *("req_states", "batch_sharder", "decode_query_len", "lora_config", "lora_manager"),
        Need("masked_token_ids", since="0.35", stand_in=None),
    ],
    "vllm.v1.worker.gpu.states:RequestState": ["req_id_to_index"],
    "vllm.v1.worker.gpu.buffer_utils:UvaBackedTensor": ["np", "gpu", "copy_to_uva()"],
    "vllm.v1.worker.gpu.buffer_utils:StagedWriteTensor": ["clear_staged_writes()"],
    "vllm.v1.worker.gpu.input_batch:InputBatch": [
        *("req_ids", "num_reqs", "num_tokens", "num_scheduled_tokens", "cu_num_logits"),
        *("idx_mapping_np", "query_start_loc_np", "prefill_len_np", "expanded_local_pos"),
        "num_computed_prefill_tokens_np",
    ],
    "vllm.v1.worker.gpu.sample.sampler:Sampler": [
        *("__call__(logits, input_batch)", "apply_staged_writes()"),
        "apply_sampling_params(logits, expanded_idx_mapping, idx_mapping, idx_mapping_np, "
        "skip_top_k_top_p=)",
        *("compute_nans", "sampling_states", "needs_logits_processing"),
        speedup(
            "sample(logits, expanded_idx_mapping, idx_mapping, idx_mapping_np, pos, "
            "return_logprobs=)"
        ),
        speedup("logprobs_mode"),
    ],
    "vllm.v1.worker.gpu.sample.states:SamplingStates": [
        *("apply_top_k_top_p(logits, expanded_idx_mapping, idx_mapping_np)", "temperature"),
        *map(speedup, ("seeds", "top_k", "top_p", "min_p", "vocab_size")),
    ],
    "vllm.v1.worker.gpu.sample.gumbel": [
        speedup(
            "gumbel_sample(logits, expanded_idx_mapping, temperature, seed, pos, "
            "apply_temperature=, is_drafting=)"
        ),
    ],
    "vllm.v1.worker.gpu.sample.output:SamplerOutput": ["num_nans", "sampled_token_ids"],
    "vllm.v1.worker.gpu.structured_outputs:StructuredOutputsWorker": [
        "apply_grammar_bitmask(logits)",
    ],
    "vllm.v1.worker.gpu.sample.prompt_logprob:PromptLogprobsWorker": [
        "compute_prompt_logprobs(logits_fn, hidden_states, input_batch, all_token_ids, "
        "num_computed_tokens, prompt_lens)",
        "uses_prompt_logprobs",
        Need(
            "compute_prompt_token_id_logprobs(logits_fn, hidden_states, input_batch, prompt_lens)",
            since="0.31",
        ),
        Need("prompt_logprob_start", since="0.34", stand_in=releases.ZERO_FOR_EVERY_SLOT),
    ],
    "vllm.v1.worker.gpu.async_utils:AsyncOutput": [
        *("get_output()", "copy_event", "num_nans", "model_runner_output"),
        *("sampled_token_ids", "num_sampled_tokens_np"),
        Need("pending_aux_output", since="0.31", stand_in=None),
    ],
    "vllm.model_executor.utils": [
        Need("kernel_parameters(layer)", since="0.34", stand_in=releases.kernel_parameters),
    ],
    "vllm.model_executor.layers.linear:ColumnParallelLinear": [
        *("output_partition_sizes", "tp_rank", "tp_size"),
    ],
    "vllm.model_executor.layers.vocab_parallel_embedding:VocabParallelEmbedding": [
        *("num_embeddings_per_partition", "shard_indices"),
    ],
    "vllm.model_executor.layers.vocab_parallel_embedding:VocabParallelEmbeddingShardIndices": [
        *("org_vocab_start_index", "org_vocab_end_index", "num_org_elements_padded"),
        *("added_vocab_start_index", "added_vocab_end_index"),
    ],
}

_ORIGIN: Table = {
    place: [Need(name, only_for="a fault's origin in its log line") for name in names]
    for place, names in {
        "vllm.v1.worker.gpu.model_runner:GPUModelRunner": (
            *("kv_cache_config", "kernel_block_sizes", "block_tables", "compilation_config"),
        ),
        "vllm.v1.worker.gpu.block_table:BlockTables": ("block_sizes",),
        "vllm.v1.kv_cache_interface:KVCacheConfig": ("kv_cache_groups",),
        "vllm.config.compilation:CompilationConfig": ("static_forward_context",),
        "vllm.config.parallel:ParallelConfig": ("decode_context_parallel_size",),
        "vllm.model_executor.layers.attention.attention:Attention": ("kv_cache",),
        "vllm.distributed.parallel_state": ("get_pp_group",),
    }.items()
}

_ENGINE: Table = {
    "vllm.v1.core.sched.scheduler:Scheduler": [
        *("schedule()", "update_from_output(scheduler_output, model_runner_output)"),
        "_preempt_request(request, timestamp, drop_stale_output=)",
        *("requests", "running", "grammar_compile_error_reqs", "connector", "vllm_config"),
        *("kv_cache_manager", "encoder_cache_manager"),
        Need("aux_output_connector", since="0.31", stand_in=None),
    ],
    "vllm.v1.core.sched.output:SchedulerOutput": [
        *("scheduled_new_reqs", "scheduled_spec_decode_tokens", "free_encoder_mm_hashes"),
        "total_num_scheduled_tokens",
    ],
    "vllm.v1.core.sched.output:NewRequestData": [
        *("req_id", "sampling_params", "num_computed_tokens"),
    ],
    "vllm.v1.outputs:ModelRunnerOutput": [
        *("req_ids", "sampled_token_ids", "num_nans_in_logits", "prompt_logprobs_dict"),
        Need("prompt_token_id_logprobs_dict", since="0.31", stand_in={}),
    ],
    "vllm.v1.request:Request": [
        "__init__(request_id, prompt_token_ids, sampling_params, pooling_params)",
        *("is_finished()", "take_prefill_stats()", "status", "num_tokens", "num_prompt_tokens"),
        *("sampling_params", "lora_request", "mm_features", "block_hashes", "spec_token_ids"),
        *("num_nans_in_logits", "num_stale_output_tokens", "drop_stale_output"),
        "num_computed_tokens",
    ],
    "vllm.v1.request:RequestStatus": ["RUNNING", "FINISHED_ERROR"],
    "vllm.v1.kv_cache_interface:KVCacheConfig": ["needs_kv_cache_zeroing"],
    "vllm.v1.core.kv_cache_manager:KVCacheManager": [
        *("get_block_ids(request_id)", "enable_caching", "coordinator"),
    ],
    "vllm.v1.core.kv_cache_coordinator:KVCacheCoordinator": [
        *("find_longest_cache_hit(block_hashes, max_cache_hit_length)", "single_type_managers"),
    ],
    "vllm.v1.core.single_type_kv_cache_manager:SingleTypeKVCacheManager": ["block_pool"],
    "vllm.v1.core.block_pool:BlockPool": ["evict_blocks(block_ids)"],
    "vllm.v1.core.kv_cache_utils:KVCacheBlock": ["block_id"],
    "vllm.v1.engine:EngineCoreOutputs": ["outputs"],
    "vllm.v1.engine:EngineCoreOutput": [
        *("request_id", "new_token_ids", "stop_reason"),
        *("num_nans_in_logits", "prefill_stats"),
    ],
}

_ADMISSION: Table = {
    "vllm.envs": [
        *("VLLM_MAX_N_SEQUENCES", "VLLM_MAX_NUM_BAD_WORDS", "VLLM_MAX_BAD_WORDS_TOTAL_TOKENS"),
    ],
    "vllm.sampling_params:SamplingParams": [
        Need("from_optional()", hook="frontend.admission:from_optional"),
        *("all_stop_token_ids", "bad_words_token_ids", "skip_reading_prefix_cache"),
    ],
    "vllm.v1.worker.gpu.sample.logit_bias": [
        *("MAX_NUM_ALLOWED_TOKEN_IDS", "MAX_NUM_LOGIT_BIAS_TOKENS", "MAX_NUM_STOP_TOKEN_IDS"),
    ],
    "vllm.v1.engine:EngineCoreRequest": [
        *("request_id", "external_req_id", "sampling_params", "params", "resumable"),
    ],
    "vllm.v1.engine.input_processor:InputProcessor": [
        Need(
            "process_inputs(request_id, prompt, params)", hook="frontend.admission:process_inputs"
        ),
    ],
    "vllm.v1.engine.llm_engine:LLMEngine": [
        Need("add_request(request_id, prompt)", hook="frontend.admission:add_request"),
        Need("__init__()", hook="frontend.setup:llm_engine"),
        *("engine_core", "output_processor", "collective_rpc(method, args=)"),
    ],
    "vllm.v1.engine.async_llm:AsyncLLM": [
        Need("add_request(request_id, prompt)", hook="frontend.admission:add_request_async"),
    ],
    "vllm.v1.engine.output_processor:OutputProcessor": [
        Need("add_request(request)", hook="frontend.admission:record_request"),
    ],
    "vllm.v1.engine.core_client": ["InprocClient"],
    "vllm.v1.serial_utils": ["MsgpackEncoder", "MsgpackDecoder"],
    "vllm.entrypoints.openai.completion.protocol:CompletionRequest": [BEAM_HOOK],
    "vllm.entrypoints.openai.chat_completion.protocol:ChatCompletionRequest": [BEAM_HOOK],
}

_REPLIES: Table = {
    "vllm.exceptions": ["GenerationError", "VLLMValidationError", "VLLMClientError", "VLLMError"],
    "vllm.outputs:CompletionOutput": ["index", "text", "token_ids", "finish_reason", "stop_reason"],
    "vllm.outputs:RequestOutput": [
        Need("add(next_output, aggregate)", hook="frontend.outputs:merge_outputs"),
        *("outputs", "finished"),
    ],
    "vllm.sampling_params:RequestOutputKind": ["FINAL_ONLY"],
    "vllm.v1.engine.output_processor:OutputProcessor": [
        Need("__init__()", hook="frontend.setup:output_processor"),
        "process_outputs(engine_core_outputs, engine_core_timestamp, iteration_stats)",
        "request_states",
    ],
    "vllm.v1.engine.output_processor:RequestState": [
        *("_new_completion_output()", "external_req_id", "request_index", "output_kind"),
        *("queue", "stats"),
    ],
    "vllm.v1.engine.output_processor:RequestOutputCollector": [
        *("put(output)", "get_nowait()", "output"),
    ],
    "vllm.v1.metrics.stats": ["IterationStats"],
    "vllm.v1.engine.async_llm": ["InputStreamError"],
    "vllm.v1.engine.async_llm:AsyncLLM": [
        Need("__init__(usage_context=)", hook="frontend.setup:async_llm"),
        Need("generate(prompt, sampling_params, request_id)", hook="frontend.reply:number_choices"),
        Need("get_supported_tasks()", hook="frontend.setup:check_engines"),
        Need(
            "check_health_generate(timeout_s)",
            hook="frontend.health:check_health_generate",
            since="0.35",
            stand_in=releases.check_health_generate,
        ),
        Need("collective_rpc()", hook="frontend.health:without_canaries"),
        Need("reset_prefix_cache()", hook="frontend.health:without_canaries"),
        *("engine_core", "output_processor", "errored", "tokenizer", "abort(request_id)"),
    ],
    "vllm.v1.engine.core_client:AsyncMPClient": [
        *("_call_utility_async(method, engine=)", "core_engines"),
    ],
    "vllm.v1.engine.exceptions": [
        Need("EngineUnhealthyError", since="0.35", stand_in=releases.EngineUnhealthyError),
    ],
    "vllm.usage.usage_lib:UsageContext": ["OPENAI_API_SERVER", "OPENAI_BATCH_RUNNER"],
    "vllm.entrypoints.common.offline | vllm.entrypoints.offline_utils:OfflineInferenceMixin": [
        Need("_run_engine()", hook="frontend.offline:run_engine"),
    ],
    "vllm.entrypoints.generate.beam_search.offline:BeamSearchOfflineMixin": [
        Need("beam_search()", hook="frontend.beam_search:beam_search"),
        Need("_beam_search_step(instances_batch)", hook="frontend.beam_search:step"),
    ],
    "vllm.entrypoints.generate.beam_search.utils:BeamSearchOutput": ["sequences"],
    "vllm.entrypoints.generate.beam_search.utils:BeamSearchInstance": ["beams", "completed"],
    "vllm.entrypoints.generate.beam_search.utils:BeamSearchSequence": ["tokens"],
    "vllm.entrypoints.launchers.app": [
        Need("init_exception_handler", hook="frontend.setup:app"),
    ],
    "vllm.entrypoints.serve.engine.serving:BaseServing": [
        Need(
            "create_error_response()",
            hook="frontend.errors:create_error_response",
            only_for="the type of a 400 in a chat stream",
        ),
    ],
    "vllm.entrypoints.openai.models.serving:OpenAIServingModels": [
        Need("__init__(engine_client)", hook="frontend.outputs:note_serving_classes"),
    ],
    "vllm.entrypoints.openai.responses.serving:OpenAIServingResponses": [
        Need(
            "responses_stream_generator(request, sampling_params, result_generator)",
            hook="frontend.responses_api:stream",
        ),
        Need("_run_background_request(request)", hook="frontend.responses_api:background"),
        "response_store",
    ],
}

NEEDS = [
    *(
        need
        for part in (_START_UP, _WORKER, _ORIGIN, _ENGINE, _ADMISSION, _REPLIES)
        for need in placed(part)
    ),
    *(need for option, (part, _) in OPTIONS.items() for need in placed(part, option)),
]

RAY_NEEDS = [
    *placed({"ray.actor:ActorClass": [Need("options()", hook="attach.cluster:actor_options")]})
]

# These hold under policy `off` too, so that stock behaviour can be tried without a GPU.
NO_GPU_NEEDS = [
    *placed(
        {
            "vllm.platforms": [
                Need("resolve_current_platform_cls_qualname()", hook="no_gpu:choose_platform")
            ],
            "vllm.engine.arg_utils:EngineArgs": [
                Need("create_engine_config()", hook="no_gpu:small_defaults")
            ],
        }
    )
]
