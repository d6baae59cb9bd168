"""Finds names and signatures in an installed package, by reading its source.

Importing vLLM's modules would take many seconds and a device, and would not show the attributes
that a class sets on its instances.
"""

import ast
import importlib.util
from collections.abc import Iterator
from pathlib import Path

_FUNCTIONS = ast.FunctionDef | ast.AsyncFunctionDef


class PythonSource:
    def __init__(self, package: str) -> None:
        if (spec := importlib.util.find_spec(package)) is None or spec.origin is None:
            raise ModuleNotFoundError(f"{package} is not installed", name=package)
        self._root = Path(spec.origin).parents[1]
        self._modules: dict[str, dict[str, ast.AST]] = {}
        self._classes: dict[tuple[str, str], dict[str, ast.AST]] = {}

    def has(self, modules: list[str], owner: str, name: str, parameters: list[str] | None) -> bool:
        """In the first of `modules` that exists, and in the class `owner`, if any.

        With `parameters` it must be a function that begins with them. `keyword=` may be anywhere.
        """
        module = next(filter(self._names, modules), modules[0])
        found = (self._members(module, owner) if owner else self._names(module)).get(name)
        if parameters is None:
            return found is not None
        return isinstance(found, _FUNCTIONS) and _takes(found.args, parameters)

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
