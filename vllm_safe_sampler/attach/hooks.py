"""Applies the table's hooks and stand-ins, to each of vLLM's modules as it is imported.

Workers have no hooks: the engine asks each one to adopt our subclasses, so it alone decides.
"""

import functools
import inspect
import multiprocessing
import os
import pkgutil
import sys
from collections import defaultdict
from collections.abc import Callable
from types import ModuleType
from typing import Any

import wrapt

from vllm_safe_sampler import models, no_gpu, settings
from vllm_safe_sampler.attach import float16_table, table
from vllm_safe_sampler.attach.needs import NO_STAND_IN, Need
from vllm_safe_sampler.attach.seams import require_names

_COPIED_PREFIXES = "VLLM_RAY_EXTRA_ENV_VAR_PREFIXES_TO_COPY"
_applied: set[tuple[str, str]] = set()
# vLLM swallows a plugin's import errors, so these wait here until `install` can raise them.
_missing: list[str] = []
_installed = False


def arm() -> None:
    """Patch each module now or when it is imported. Idempotent, and leaves errors to `install`."""
    # Every multiprocessing child gets this dict, and unpickling `arm` imports this package there.
    multiprocessing.current_process()._config["vllm_safe_sampler"] = arm  # type: ignore[attr-defined]
    no_gpu.platform_plugin()  # Sets Triton's variable before anything imports Triton.
    _apply_on_import(table.NEEDS + table.RAY_NEEDS, settings.is_on)
    _apply_on_import(table.NO_GPU_NEEDS, settings.wants_no_gpu)
    # Under policy `off` too: a rollback must not take someone's model away.
    _apply_on_import(float16_table.HOOKS, settings.safe_float16)
    _after_import("vllm.model_executor.models.registry", models.register)
    _after_import("vllm.transformers_utils.config", models.register_configs)


def install() -> None:
    """vLLM's plugin entry point: arm, and stop start-up if anything would be left unprotected."""
    global _installed
    settings.current()
    arm()
    if settings.is_on():
        require_names(_missing)
        _installed = True
    # Unpatched, vLLM copies only listed variables to data-parallel engines on Ray.
    elif settings.PREFIX not in (prefixes := os.environ.get(_COPIED_PREFIXES, "")):
        os.environ[_COPIED_PREFIXES] = f"{settings.PREFIX},{prefixes}"


def add_stand_ins() -> None:
    """For a worker, which its engine protects even if its own node says policy `off`."""
    _apply_on_import([need for need in table.NEEDS if not need.hook], lambda: True)


def _apply_on_import(needs: list[Need], enabled: Callable[[], bool]) -> None:
    by_module = defaultdict(list)
    for need in needs:
        # Not the others: merely reading `current_platform` would make vLLM choose one too early.
        if need.hook or need.is_function or need.stand_in is not NO_STAND_IN:
            for module in need.modules:
                by_module[module].append(need)
    for module, own in by_module.items():
        _after_import(module, functools.partial(_apply, own, enabled))


def _after_import(name: str, hook: Callable[[ModuleType], None]) -> None:
    # vLLM loads platform plugins from inside its own imports. `install` comes back later.
    if not getattr(getattr(sys.modules.get(name), "__spec__", None), "_initializing", False):
        wrapt.register_post_import_hook(hook, name)


def _apply(needs: list[Need], enabled: Callable[[], bool], module: ModuleType) -> None:
    if not enabled():
        return
    for need in needs:
        owner = getattr(module, need.owner, None) if need.owner else module
        if owner and need.stand_in is not NO_STAND_IN and not hasattr(owner, need.name):
            setattr(owner, need.name, need.stand_in)
        if owner is None or not hasattr(owner, need.name):
            # `inspection` has read the source. This catches what other plugins have done since.
            if need.is_essential and (need.hook or not need.since):
                _missing.append(str(need))
        elif need.hook and (str(need), need.hook) not in _applied:
            _applied.add((str(need), need.hook))
            _patch(owner, need.name, need.hook, _intervenes if need.changes_replies else enabled)
    if _installed:  # The server's modules are imported late.
        require_names(_missing)


def _intervenes() -> bool:
    return settings.is_on() and not settings.only_observes()


def _patch(owner: object, name: str, hook: str, enabled: Callable[[], bool]) -> None:
    """With a plain function under the stock name, because Ray pickles actor classes' methods."""
    stock = getattr(owner, name)
    # Resolved late: our modules import vLLM's, which are still being imported now.
    resolve = functools.cache(lambda: pkgutil.resolve_name(f"vllm_safe_sampler.{hook}"))

    def call(*args: Any, **kwargs: Any) -> Any:
        return resolve()(stock, *args, **kwargs) if enabled() else stock(*args, **kwargs)

    async def call_async(*args: Any, **kwargs: Any) -> Any:
        return await call(*args, **kwargs)

    hooked = functools.wraps(stock)(call_async if inspect.iscoroutinefunction(stock) else call)
    is_static = isinstance(inspect.getattr_static(owner, name), staticmethod)
    setattr(owner, name, staticmethod(hooked) if is_static else hooked)
