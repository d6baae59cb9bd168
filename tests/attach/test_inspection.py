"""The check of the table, on copies of the installed vLLM in which something has moved."""

import ast
import importlib.util
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from vllm_safe_sampler.attach import table
from vllm_safe_sampler.attach.inspection import inspect_vllm
from vllm_safe_sampler.check.display import describe_inspection

VLLM = Path(importlib.util.find_spec("vllm").origin).parent
SCHEDULER, SAMPLER = "v1/core/sched/scheduler.py", "v1/worker/gpu/sample/sampler.py"


@pytest.fixture
def changed(tmp_path, monkeypatch):
    def inspect_with(file, pattern=None, replacement=None, version=None):
        """Without a pattern the file is gone."""
        copy, path = tmp_path / "vllm", tmp_path / "vllm" / file
        copy.mkdir()
        for folder in reversed(Path(file).parents):
            for entry in (VLLM / folder).iterdir():
                if not path.is_relative_to(link := copy / folder / entry.name):
                    link.parent.mkdir(exist_ok=True)
                    link.symlink_to(entry)
        if pattern:
            shutil.copy(VLLM / file, path)
            path.write_text(re.sub(pattern, replacement, path.read_text()))
        spec = importlib.util.spec_from_file_location("vllm", copy / "__init__.py")
        monkeypatch.setattr(importlib.util, "find_spec", lambda name: spec)
        if version:
            monkeypatch.setattr("importlib.metadata.version", lambda name: version)
        return inspect_vllm.__wrapped__()

    return inspect_with


def test_the_installed_release_has_everything():
    found = inspect_vllm()
    assert (found.tested, found.missing, found.lost) == (True, [], {})
    assert found.missing_for_options == {}


@pytest.mark.parametrize(
    ("file", "pattern", "replacement", "missing"),
    [
        (SCHEDULER, "def _preempt_request", "def _preempt", "Scheduler._preempt_request"),
        (SCHEDULER, "drop_stale_output: bool", "drop: bool", "Scheduler._preempt_request"),
        (SAMPLER, r"(def __call__\(\s*self,)", r"\1 new,", "Sampler.__call__"),
        ("v1/request.py", r"self\.spec_token_ids", "self.drafts", "Request.spec_token_ids"),
        ("entrypoints/launchers/app.py", None, None, "app.init_exception_handler"),
    ],
    ids=["method", "keyword", "position", "attribute", "module that is imported late"],
)
def test_what_has_moved_is_named(changed, file, pattern, replacement, missing):
    (found,) = changed(file, pattern, replacement).missing
    assert missing in found


def test_what_one_option_needs_stops_only_servers_with_that_option(changed):
    found = changed("lora/worker_manager.py", "def _load_adapter", "def _read_adapter")
    assert found.missing == found.missing_for(SimpleNamespace(lora_config=None)) == []
    (name,) = found.missing_for(SimpleNamespace(lora_config=object()))
    assert name.endswith("._load_adapter(lora_request) (needed for --enable-lora)")
    assert "cannot be protected with --enable-lora" in describe_inspection(found)


def test_a_server_without_options_imports_nothing_that_only_they_need():
    optional = {module for need in table.NEEDS if need.option for module in need.modules}
    optional -= {module for need in table.NEEDS if not need.option for module in need.modules}
    package, read, imported = Path(table.__file__).parents[2], set(), set()
    waiting = {"vllm_safe_sampler.worker.runner", "vllm_safe_sampler.engine.core"}
    while waiting:
        read.add(module := waiting.pop())
        path = package.joinpath(*module.split(".")).with_suffix(".py")
        for node in ast.parse(path.read_text()).body if path.exists() else ():
            if isinstance(node, ast.ImportFrom):
                imported |= {node.module, *(f"{node.module}.{name.name}" for name in node.names)}
        waiting |= {module for module in imported if module.startswith("vllm_safe_sampler")} - read
    assert "vllm.v1.worker.gpu.sample.sampler" in imported
    assert imported & optional == set()


def test_a_moved_speedup_stops_nothing(changed):
    found = changed(SAMPLER, r"def sample\(", "def draw(")
    assert (found.missing, list(found.lost)) == ([], ["fused sampling"])


@pytest.mark.parametrize(("version", "is_missed"), [("0.34.1.dev5", False), ("0.37.0rc1", True)])
def test_only_older_releases_may_lack_a_newer_name(changed, version, is_missed):
    found = changed("v1/worker/gpu/model_runner.py", "masked_token_ids", "renamed", version)
    assert any("GPUModelRunner.masked_token_ids" in name for name in found.missing) == is_missed
    assert found.tested != is_missed


def test_no_entry_serves_only_releases_that_have_left_the_window():
    releases = {need.since for need in table.NEEDS} - {None}
    assert all(table.OLDEST < release <= table.NEWEST for release in releases)
