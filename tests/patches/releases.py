"""The releases that the diffs apply to, stock and patched, importable beside each other."""

import importlib
import re
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from unittest import mock

import httpx
import pytest

ROOT = Path(__file__).parents[2]


def unpack(release, folder, *, patched):
    source = ROOT / "build" / "upstream" / release
    if not source.exists():
        pytest.fail(f"{release} has not been downloaded: run scripts/fetch-upstream", pytrace=False)
    shutil.copytree(source, folder, dirs_exist_ok=True)
    if patched:
        diff = ROOT / "patches" / f"{release}.diff"
        subprocess.run(["patch", "-p1", "--fuzz=0", "-s", "-i", diff], cwd=folder, check=True)


class Release:
    """A package under another name, since this process may also hold today's `vllm`."""

    def __init__(self, release, package, folder, *, patched):
        unpack(release, folder, patched=patched)
        self.name = f"{'patched' if patched else 'stock'}_{package}"
        self.path = (folder / package).rename(folder / self.name)
        for file in self.path.rglob("*.py"):
            source = file.read_text(encoding="utf-8")
            source = re.sub(rf"(?m)^import {package}$", f"import {self.name} as {package}", source)
            source = re.sub(rf"(?m)^( *from |import ){package}\b", rf"\1{self.name}", source)
            file.write_text(source, encoding="utf-8")

    def __getitem__(self, module):
        with mock.patch.object(sys, "path", [str(self.path.parent), *sys.path]):
            return importlib.import_module(f"{self.name}.{module}")

    def skip_init(self, *packages):
        """Leave out an `__init__.py` that would import the whole product and its dependencies."""
        for package in packages:
            (self.path / package / "__init__.py").write_text("")

    def replace(self, module, **attributes):
        sys.modules[f"{self.name}.{module}"] = stand_in(module, **attributes)


def stand_in(name, **attributes):
    module = ModuleType(name)
    vars(module).update(attributes)
    return module


@contextmanager
def absent_modules(modules):
    """Stand in for modules that are not installed, without dropping those imported meanwhile."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        for name, attributes in modules.items():
            monkeypatch.setitem(sys.modules, name, stand_in(name, **attributes))
        yield


def http_client(app):
    return httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost")
