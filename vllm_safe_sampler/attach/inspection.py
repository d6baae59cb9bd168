"""Checks the table against the installed vLLM's source."""

from __future__ import annotations

import functools
import importlib.metadata
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from packaging.version import Version

from vllm_safe_sampler.attach import table
from vllm_safe_sampler.python_source import PythonSource

if TYPE_CHECKING:
    from vllm.config import VllmConfig


@dataclass(frozen=True)
class Inspection:
    version: str
    tested: bool
    num_names: int
    missing: list[str] = field(default_factory=list)
    missing_for_options: dict[str, list[str]] = field(default_factory=dict)
    lost: dict[str, list[str]] = field(default_factory=dict)  # By what we then run without.


@functools.cache
def inspect_vllm(option: str | None = None) -> Inspection:
    """All of the table, or only what `option` needs, so that no other module is parsed."""
    source, version = PythonSource("vllm"), importlib.metadata.version("vllm")
    needs = [need for need in table.NEEDS if need.modules[0].startswith("vllm.")]
    needs = [need for need in needs if option in (None, need.option)]
    names = {name for need in needs for name in (need.owner, need.name) if name}
    found = Inspection(version, is_tested(), len(names))
    for need in needs:
        # A build from source between two releases has a version below the later one.
        is_too_new = need.since and Version(version) < Version(need.since)
        if is_too_new or source.has(need.modules, need.owner, need.name, need.parameters):
            continue
        if need.only_for:
            found.lost.setdefault(need.only_for, []).append(str(need))
        elif need.option == table.GUARD:
            found.missing.append(str(need))
        else:
            found.missing_for_options.setdefault(need.option, []).append(str(need))
    return found


def is_tested() -> bool:
    release = Version(importlib.metadata.version("vllm")).release[:2]
    return Version(table.OLDEST).release <= release <= Version(table.NEWEST).release


def missing_for(option: str) -> list[str]:
    return inspect_vllm(option).missing_for_options.get(option, [])


def missing_for_options(config: VllmConfig) -> list[str]:
    """Of the options that this server has."""
    needs = [need for need in table.GUARDS_NEEDS if need.option != table.GUARD]
    chosen = dict.fromkeys(n.option for n in needs if n.is_on() and n.is_configured(config))
    return [f"{name} (needed for {option})" for option in chosen for name in missing_for(option)]


def describe_missing(missing: list[str]) -> str:
    version, names = importlib.metadata.version("vllm"), ", ".join(dict.fromkeys(missing))
    return f"vLLM {version} has no {names}. The tested releases are {table.TESTED_RELEASES}"
