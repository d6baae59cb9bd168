"""Reads `table.toml`, whose head explains the notation."""

from __future__ import annotations

import tomllib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vllm_safe_sampler import settings

if TYPE_CHECKING:
    from vllm.config import VllmConfig

GUARD = "the guard"  # The option of what every server needs.


@dataclass(frozen=True)
class Need:
    modules: list[str]  # It is in the first of these that exists,
    owner: str  # and in this class, if any.
    signature: str
    hook: str | None = None
    also_under: Sequence[str] = ()
    since: str | None = None
    stand_in: str | None = None
    only_for: str | None = None
    option: str = GUARD
    setting: str | None = None
    config: str | None = None
    equals: str | None = None

    @property
    def name(self) -> str:
        return self.signature.partition("(")[0]

    @property
    def parameters(self) -> list[str] | None:
        """None if it need not be a function."""
        _, is_function, rest = self.signature.partition("(")
        return rest.rstrip(")").replace(",", " ").split() if is_function else None

    def is_on(self) -> bool:
        """By the settings of this process, which may change between engines."""
        is_set = self.setting is None or getattr(settings, self.setting)()
        return is_set and (settings.is_on() or "off" in self.also_under)

    def is_configured(self, config: VllmConfig) -> bool:
        value = config
        for attribute in self.config.split(".") if self.config else ():
            value = value and getattr(value, attribute)
        return value == self.equals if self.equals else bool(value)

    def __str__(self) -> str:
        return ".".join(filter(None, (self.modules[0], self.owner, self.signature)))


def _needs_in(section: dict[str, Any]) -> Iterator[Need]:
    places = {key: entries for key, entries in section.items() if "." in key}
    shared = {key: value for key, value in section.items() if key not in places}
    for place, entries in places.items():
        modules, _, owner = place.partition(":")
        for entry in entries:
            fields = shared | ({"name": entry} if isinstance(entry, str) else entry)
            yield Need(modules.split(" | "), owner, fields.pop("name"), **fields)


_TABLE = tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))
OLDEST, NEWEST = _TABLE.pop("oldest"), _TABLE.pop("newest")
TESTED_RELEASES = f"{OLDEST} to {NEWEST}"
FUSED_SAMPLING, DOCTOR = _TABLE["fused_sampling"]["only_for"], _TABLE["doctor"]["option"]
AUDITS = _TABLE["audits"]["option"]
NEEDS = [need for section in _TABLE.values() for need in _needs_in(section)]
# The guard's own, with or without an option. The rest has refusals of its own.
GUARDS_NEEDS = [need for need in NEEDS if "off" not in need.also_under]
