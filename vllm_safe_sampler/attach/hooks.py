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
from vllm_safe_sampler.attach import releases
from vllm_safe_sampler.attach.seams import require_names
from vllm_safe_sampler.attach.table import GUARD, NEEDS, Need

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
    _apply_on_import(NEEDS, Need.is_on)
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
    _apply_on_import([need for need in NEEDS if not need.hook], lambda need: True)


def _apply_on_import(needs: list[Need], is_on: Callable[[Need], bool]) -> None:
    by_module = defaultdict(list)
    for need in needs:
        if need.hook or need.stand_in or _is_required_on_import(need):
            for module in need.modules:
                by_module[module].append(need)
    for module, own in by_module.items():
        _after_import(module, functools.partial(_apply, own, is_on))


def _is_required_on_import(need: Need) -> bool:
    """`inspection` has read the source. This catches what other plugins have done since."""
    if need.only_for or need.config:
        return False
    # Only functions: merely reading `current_platform` would make vLLM choose one too early.
    is_plain_function = need.parameters is not None and need.option == GUARD and not need.since
    return bool(need.hook) or is_plain_function


def _after_import(name: str, hook: Callable[[ModuleType], None]) -> None:
    # vLLM loads platform plugins from inside its own imports. `install` comes back later.
    if not getattr(getattr(sys.modules.get(name), "__spec__", None), "_initializing", False):
        wrapt.register_post_import_hook(hook, name)


def _apply(needs: list[Need], is_on: Callable[[Need], bool], module: ModuleType) -> None:
    for need in filter(is_on, needs):
        owner = getattr(module, need.owner, None) if need.owner else module
        if owner and need.stand_in and not hasattr(owner, need.name):
            setattr(owner, need.name, getattr(releases, need.stand_in))
        if owner is None or not hasattr(owner, need.name):
            if _is_required_on_import(need):
                _missing.append(str(need))
        elif need.hook and (str(need), need.hook) not in _applied:
            _applied.add((str(need), need.hook))
            _patch(owner, need)
    if _installed and settings.is_on():  # The server's modules are imported late.
        require_names(_missing)


def _patch(owner: object, need: Need) -> None:
    """With a plain function under the stock name, because Ray pickles actor classes' methods."""
    stock = getattr(owner, need.name)
    # Resolved late: our modules import vLLM's, which are still being imported now.
    resolve = functools.cache(lambda: pkgutil.resolve_name(f"vllm_safe_sampler.{need.hook}"))

    def call(*args: Any, **kwargs: Any) -> Any:
        runs = need.is_on() and ("observe" in need.also_under or not settings.only_observes())
        return resolve()(stock, *args, **kwargs) if runs else stock(*args, **kwargs)

    async def call_async(*args: Any, **kwargs: Any) -> Any:
        return await call(*args, **kwargs)

    hooked = functools.wraps(stock)(call_async if inspect.iscoroutinefunction(stock) else call)
    is_static = isinstance(inspect.getattr_static(owner, need.name), staticmethod)
    setattr(owner, need.name, staticmethod(hooked) if is_static else hooked)
