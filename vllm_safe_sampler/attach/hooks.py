"""Every function that is patched, and the check that each is still there.

A hook is called with the stock function in front of its arguments. Workers have no hooks:
the engine asks each one to adopt our subclasses (`worker/runner.py`), so it alone decides.
"""

import functools
import inspect
import multiprocessing
import os
import pkgutil
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import wrapt

from vllm_safe_sampler import models, no_gpu, settings
from vllm_safe_sampler.attach.seams import UnprotectedError

# Module, then patched name, then hook. A plain function is patched in the module that calls it.
HOOKS = {
    "vllm.engine.arg_utils": {
        "EngineArgs.create_engine_config": "engine.startup:create_engine_config",
    },
    "vllm.config.device": {
        "DeviceConfig.__post_init__": "no_gpu:suggest_no_gpu",
    },
    "vllm.v1.engine.core": {
        "EngineCore._initialize_kv_caches": "engine.startup:protect_workers",
    },
    "vllm.v1.executor.abstract": {
        "Executor.initialize_from_config": "engine.startup:initialize_from_config",
    },
    "vllm.sampling_params": {
        "SamplingParams.from_optional": "frontend.admission:from_optional",
    },
    "vllm.v1.engine.input_processor": {
        "InputProcessor.process_inputs": "frontend.admission:process_inputs",
    },
    "vllm.v1.engine.llm_engine": {
        "LLMEngine.add_request": "frontend.admission:add_request",
    },
    "vllm.entrypoints.openai.completion.protocol": {
        "CompletionRequest.to_beam_search_params": "frontend.admission.beam_search:completion",
    },
    "vllm.entrypoints.openai.chat_completion.protocol": {
        "ChatCompletionRequest.to_beam_search_params": "frontend.admission.beam_search:chat",
    },
    "vllm.entrypoints.speech_to_text.transcription.protocol": {
        "TranscriptionRequest.to_beam_search_params": "frontend.admission.beam_search:transcribe",
    },
    "vllm.entrypoints.speech_to_text.translation.protocol": {
        "TranslationRequest.to_beam_search_params": "frontend.admission.beam_search:translate",
    },
    "vllm.v1.engine.output_processor": {
        "OutputProcessor.add_request": "frontend.admission:record_request",
        "OutputProcessor.__init__": "frontend.outputs:protect_output_processor",
    },
    "vllm.outputs": {
        "RequestOutput.add": "frontend.outputs:merge_outputs",
    },
    "vllm.entrypoints.common.offline": {
        "OfflineInferenceMixin._run_engine": "frontend.offline:run_engine",
    },
    "vllm.entrypoints.generate.beam_search.offline": {
        "BeamSearchOfflineMixin.beam_search": "frontend.beam_search:beam_search",
    },
    "vllm.v1.engine.async_llm": {
        "AsyncLLM.add_request": "frontend.admission:add_request_async",
        "AsyncLLM.__init__": "frontend.health:attach_canary",
        "AsyncLLM.get_supported_tasks": "frontend.health:check_engines",
        "AsyncLLM.check_health_generate": "frontend.health:check_health_generate",
    },
    "vllm.entrypoints.openai.models.serving": {
        "OpenAIServingModels.__init__": "frontend.outputs:note_serving_classes",
    },
    "vllm.entrypoints.serve.engine.serving": {
        "BaseServing.create_error_response": "frontend.errors:create_error_response",
    },
    "vllm.entrypoints.launchers.app": {
        "init_exception_handler": "frontend.middleware:add_middleware",
    },
    "vllm.entrypoints.openai.responses.serving": {
        "OpenAIServingResponses.responses_stream_generator": "frontend.responses_api:stream",
        "OpenAIServingResponses._run_background_request": "frontend.responses_api:background",
    },
    "ray.actor": {
        "ActorClass.options": "attach.cluster:actor_options",
    },
}

# These hold under policy `off` too, so that stock behaviour can be tried without a GPU.
NO_GPU_HOOKS = {
    "vllm.platforms": {"resolve_current_platform_cls_qualname": "no_gpu:choose_platform"},
    "vllm.engine.arg_utils": {"EngineArgs.create_engine_config": "no_gpu:small_defaults"},
}

_COPIED_PREFIXES = "VLLM_RAY_EXTRA_ENV_VAR_PREFIXES_TO_COPY"
_applied: set[str] = set()
_missing: list[str] = []


def arm() -> None:
    """Patch each module now or when it is imported. Idempotent, and leaves errors to `install`."""
    # Every multiprocessing child gets this dict, and unpickling `arm` imports this package there.
    multiprocessing.current_process()._config["vllm_safe_sampler"] = arm  # type: ignore[attr-defined]
    no_gpu.platform_plugin()  # Sets Triton's variable before anything imports Triton.
    for table, enabled in (HOOKS, settings.is_on), (NO_GPU_HOOKS, settings.wants_no_gpu):
        for name, hooks in table.items():
            _after_import(name, functools.partial(_patch, hooks, enabled))
    # Under policy `off` too: a rollback must not take someone's model away.
    _after_import("vllm.model_executor.models.registry", models.register)
    _after_import("vllm.transformers_utils.config", models.register_configs)


def install() -> None:
    """vLLM's plugin entry point: arm, and stop start-up if anything would be left unprotected."""
    settings.current()
    arm()
    if not settings.is_on():
        # Unpatched, vLLM copies only listed variables to data-parallel engines on Ray.
        if settings.PREFIX not in (prefixes := os.environ.get(_COPIED_PREFIXES, "")):
            os.environ[_COPIED_PREFIXES] = f"{settings.PREFIX},{prefixes}"
    elif missing := _missing + _missing_modules():
        raise UnprotectedError(f"this vLLM has no {', '.join(missing)}")


def _after_import(name: str, hook: Callable[[ModuleType], None]) -> None:
    # vLLM loads platform plugins from inside its own imports. `install` comes back later.
    if not getattr(getattr(sys.modules.get(name), "__spec__", None), "_initializing", False):
        wrapt.register_post_import_hook(hook, name)


def _missing_modules() -> list[str]:
    """Looks for files: importing the server's modules in every process would take seconds."""
    root = Path(sys.modules["vllm"].__path__[0]).parent
    return [
        module
        for module in HOOKS
        if module.startswith("vllm.") and not (root / f"{module.replace('.', '/')}.py").exists()
    ]


def _patch(hooks: dict[str, str], enabled: Callable[[], bool], module: ModuleType) -> None:
    if not enabled():
        return
    for target, hook in hooks.items():
        if hook in _applied:
            continue
        _applied.add(hook)
        try:
            owner, name, stock = wrapt.resolve_path(module, target)
        except AttributeError:
            _missing.append(f"{module.__name__}.{target}")
            continue
        if isinstance(stock, staticmethod):
            setattr(owner, name, staticmethod(_hooked(stock.__func__, hook, enabled)))
        else:
            setattr(owner, name, _hooked(stock, hook, enabled))


def _hooked(
    stock: Callable[..., Any], hook: str, enabled: Callable[[], bool]
) -> Callable[..., Any]:
    """A plain function under the stock name, because Ray pickles the methods of actor classes."""
    # Resolved late: our modules import vLLM's, which are still being imported now.
    resolve = functools.cache(lambda: pkgutil.resolve_name(f"vllm_safe_sampler.{hook}"))

    def call(*args: Any, **kwargs: Any) -> Any:
        return resolve()(stock, *args, **kwargs) if enabled() else stock(*args, **kwargs)

    async def call_async(*args: Any, **kwargs: Any) -> Any:
        return await call(*args, **kwargs)

    return functools.wraps(stock)(call_async if inspect.iscoroutinefunction(stock) else call)
