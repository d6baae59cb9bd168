"""Checks the table against the installed vLLM, by reading its source.

Importing these modules would take many seconds and a device, and would not show the attributes
that a class sets on its instances.
"""

import ast
import functools
import importlib.metadata
import importlib.util
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from packaging.version import Version

from vllm_safe_sampler.attach import table
from vllm_safe_sampler.attach.needs import Need
from vllm_safe_sampler.attach.option_table import OPTIONS

if TYPE_CHECKING:
    from vllm.config import VllmConfig

_FUNCTIONS = ast.FunctionDef | ast.AsyncFunctionDef


@dataclass(frozen=True)
class Inspection:
    version: str
    tested: bool
    num_names: int
    missing: list[str]
    missing_for_options: dict[str, list[str]]
    lost: dict[str, list[str]]  # What we run without, and the missing names that are why.

    def missing_for(self, config: "VllmConfig") -> list[str]:
        """Besides `missing`, which every server needs."""
        return [
            f"{name} (needed for {option})"
            for option, names in self.missing_for_options.items()
            if OPTIONS[option][1](config)
            for name in names
        ]


@functools.cache
def inspect_vllm() -> Inspection:
    source, version = Source(), importlib.metadata.version("vllm")
    unmet = [
        need
        for need in table.NEEDS
        # A build from source between two releases has a version below the later one.
        if (need.since is None or Version(version) >= Version(need.since)) and not source.has(need)
    ]
    release = Version(version).release[:2]
    return Inspection(
        version,
        tested=Version(table.OLDEST).release <= release <= Version(table.NEWEST).release,
        num_names=len({name for need in table.NEEDS for name in (need.owner, need.name) if name}),
        missing=[str(need) for need in unmet if need.is_essential],
        missing_for_options=_grouped((need.option, need) for need in unmet),
        lost=_grouped((need.only_for, need) for need in unmet),
    )


def _grouped(needs: Iterator[tuple[str | None, Need]]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for key, need in needs:
        if key:
            groups.setdefault(key, []).append(str(need))
    return groups


class Source:
    """The installed vLLM's."""

    def __init__(self) -> None:
        if (spec := importlib.util.find_spec("vllm")) is None or spec.origin is None:
            raise ModuleNotFoundError("vLLM is not installed", name="vllm")
        self._root = Path(spec.origin).parents[1]
        self._modules: dict[str, dict[str, ast.AST]] = {}
        self._classes: dict[tuple[str, str], dict[str, ast.AST]] = {}

    def has(self, need: Need) -> bool:
        module = next(filter(self._names, need.modules), need.modules[0])
        names = self._members(module, need.owner) if need.owner else self._names(module)
        found = names.get(need.name)
        if need.is_function:
            return isinstance(found, _FUNCTIONS) and _takes(found.args, need.parameters)
        return found is not None

    def _names(self, module: str) -> dict[str, ast.AST]:
        if module not in self._modules:
            path = self._root.joinpath(*module.split("."))
            files = filter(Path.is_file, (path.with_suffix(".py"), path / "__init__.py"))
            text = b"".join(map(Path.read_bytes, files))
            self._modules[module] = dict(_bindings(ast.parse(text).body))
        return self._modules[module]

    def _members(self, module: str, name: str) -> dict[str, ast.AST]:
        """Of a class and its bases, wherever the module has imported them from."""
        if (module, name) not in self._classes:
            members = self._classes[module, name] = {}
            match self._names(module).get(name):
                case ast.ImportFrom(module=str(origin), level=0):
                    members |= self._members(origin, name)
                case ast.ClassDef(bases=bases, body=body) as node:
                    for base in reversed(bases):
                        members |= self._members(module, ast.unparse(base))
                    members |= {**dict(_instance_attributes(node)), **dict(_bindings(body))}
        return self._classes[module, name]


def _bindings(body: list[ast.stmt]) -> Iterator[tuple[str, ast.AST]]:
    for node in body:
        match node:
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name):
                yield name, node
            case ast.Assign([ast.Name(name)]) | ast.AnnAssign(ast.Name(name)):
                yield name, node
            case ast.ImportFrom(names=aliases):
                yield from ((alias.asname or alias.name, node) for alias in aliases)
            case ast.If():  # vLLM declares its variables under `if TYPE_CHECKING`.
                yield from _bindings(node.body + node.orelse)


def _instance_attributes(owner: ast.ClassDef) -> Iterator[tuple[str, ast.AST]]:
    for node in ast.walk(owner):
        match node:
            case ast.Attribute(ast.Name("self"), name, ast.Store()):
                yield name, node


def _takes(arguments: ast.arguments, parameters: list[str]) -> bool:
    positional = [arg.arg for arg in arguments.posonlyargs + arguments.args if arg.arg != "self"]
    leading = [name for name in parameters if not name.endswith("=")]
    anywhere = {name.removesuffix("=") for name in parameters}
    named = {*positional, *(arg.arg for arg in arguments.kwonlyargs)}
    return positional[: len(leading)] == leading and anywhere <= named
