"""Ray: ship the package and its settings with each of vLLM's actors, and arm it at start-up."""

import os
import tempfile
from collections.abc import Callable
from typing import Any

import ray
import wrapt
from ray._private.ray_constants import WORKER_PROCESS_SETUP_HOOK_ENV_VAR as SETUP_HOOK
from ray._private.runtime_env.py_modules import upload_py_modules_if_needed
from ray._private.runtime_env.setup_hook import load_and_execute_setup_hook

import vllm_safe_sampler
from vllm_safe_sampler import settings

_OUR_HOOK = f"{__name__}.set_up_worker"
_USERS_HOOK = f"{settings.PREFIX}NEXT_SETUP_HOOK"


def actor_options(stock: Callable[..., Any], actor_class: Any, **options: Any) -> Any:
    """Set per actor and not in `ray.init`, which a trainer or Ray Serve has already called."""
    if actor_class.__ray_actor_class__.__module__.startswith("vllm.v1."):
        options["runtime_env"] = _with_package(dict(options.get("runtime_env") or {}))
    return stock(actor_class, **options)


def set_up_worker() -> None:
    """Ray calls this as an actor's process starts. Importing it has armed the package."""
    if (hook := os.environ.get(_USERS_HOOK)) and (error := load_and_execute_setup_hook(hook)):
        raise RuntimeError(error)


def _with_package(runtime_env: dict[str, Any]) -> dict[str, Any]:
    # An actor's own module list and hook replace those of its parent, so carry these over.
    parent = ray.get_runtime_context().runtime_env
    modules = runtime_env.get("py_modules") or parent.get("py_modules") or []
    env_vars = {**runtime_env.get("env_vars", {}), **settings.current()}
    hook = env_vars.get(SETUP_HOOK) or parent.get("env_vars", {}).get(SETUP_HOOK)
    if hook and hook != _OUR_HOOK:
        env_vars[_USERS_HOOK] = hook
    return {
        **runtime_env,
        "py_modules": list(dict.fromkeys([*_upload(), *modules])),
        "env_vars": {**env_vars, SETUP_HOOK: _OUR_HOOK},
    }


def _upload() -> list[str]:
    """Ray names a package by its content, and sends it only if the cluster lacks it."""
    packages = {"py_modules": [vllm_safe_sampler, wrapt], "excludes": ["__pycache__"]}
    with tempfile.TemporaryDirectory() as scratch:
        uploaded = upload_py_modules_if_needed(packages, False, scratch_dir=scratch)
    return uploaded["py_modules"]
