"""The table is complete: the guard's source uses no name of vLLM's that it leaves out."""

import ast
import tomllib
from pathlib import Path

import pytest

import vllm_safe_sampler
from vllm_safe_sampler import settings
from vllm_safe_sampler.attach import releases, table

PACKAGE = Path(vllm_safe_sampler.__file__).parent
FOLDERS = ("audits", "contract", "engine", "frontend", "pooling", "worker")
FILES = [path for folder in FOLDERS for path in sorted((PACKAGE / folder).rglob("*.py"))]
DECLARED = {name for need in table.GUARDS_NEEDS for name in (need.owner, need.name)}


def nodes(path):
    """All but those that only a type checker sees."""
    tree = ast.parse(path.read_text())
    tree.body = [node for node in tree.body if "if TYPE_CHECKING" not in ast.unparse(node)[:20]]
    return ast.walk(tree)


def names_that_we_define():
    for node in (node for path in PACKAGE.rglob("*.py") for node in nodes(path)):
        match node:
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name):
                yield name
            case ast.Name(name, ast.Store()) | ast.Attribute(ast.Name("self"), name, ast.Store()):
                yield name


def used_names(path, ours):
    for node in nodes(path):
        match node:
            case ast.ImportFrom(module, aliases) if module.split(".")[0] == "vllm":
                modules = {module for need in table.GUARDS_NEEDS for module in need.modules}
                yield from (a.name for a in aliases if f"{module}.{a.name}" not in modules)
            case ast.FunctionDef(name, decorator_list=[ast.Name("override")]):
                yield name
            case ast.Attribute(ast.Name("envs"), name):
                yield name
            case ast.Attribute(value, name) if name[0] == "_" != name[1] and name not in ours:
                if not ast.unparse(value).startswith("torch."):
                    yield name


def test_every_import_override_variable_and_private_attribute_is_declared():
    ours = {*names_that_we_define(), "_replace", "_buffers"}  # And two of Python's and torch's.
    used = {(path.name, name) for path in FILES for name in used_names(path, ours)}
    assert len(used) > 50
    assert {(file, name) for file, name in used if name not in DECLARED} == set()


@pytest.mark.parametrize("need", [need for need in table.NEEDS if need.hook], ids=lambda n: n.hook)
def test_every_hook_exists(need):
    module, _, name = need.hook.partition(":")
    path = PACKAGE.joinpath(*module.split("."))
    source = path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
    assert f"def {name}(" in source.read_text()


def test_every_stand_in_setting_and_policy_exists():
    assert {need.stand_in for need in table.NEEDS} <= {None, *vars(releases)}
    assert {need.setting for need in table.NEEDS} <= {None, *vars(settings)}
    assert {policy for need in table.NEEDS for policy in need.also_under} == {"observe", "off"}


def test_each_of_the_guards_options_says_when_it_is_on_and_none_is_half_needed():
    for need in table.GUARDS_NEEDS:
        is_optional = need.option != table.GUARD
        assert bool(need.setting or need.config) == is_optional, need
        assert not (is_optional and need.only_for), need  # Start-up would not log its loss.


def test_installing_accepts_every_tested_release_and_pins_nothing_of_vllms():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert {f"vllm>={table.OLDEST}", "torch", "ray", "numba"} <= set(project["dependencies"])
