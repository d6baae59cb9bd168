"""The check of the table, on copies of the installed vLLM in which something has moved."""

import ast
import importlib.util
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from vllm_safe_sampler import settings
from vllm_safe_sampler.attach import inspection, table
from vllm_safe_sampler.attach.inspection import inspect_vllm, missing_for_options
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
        monkeypatch.setattr(inspection, "inspect_vllm", inspect_vllm.__wrapped__)
        return inspection.inspect_vllm()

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


def config(runner_type="generate", **options):
    unset = ("speculative_config", "lora_config", "kv_transfer_config", "aux_output_config")
    model = SimpleNamespace(runner_type=runner_type, is_multimodal_model=False)
    return SimpleNamespace(model_config=model, **dict.fromkeys(unset) | options)


@pytest.mark.parametrize(
    ("file", "name", "chosen", "option"),
    [
        ("lora/worker_manager.py", "_load_adapter", config(lora_config=object()), "--enable-lora"),
        ("utils/serial_utils.py", "EMBED_DTYPES", config("pooling"), "a pooling model"),
    ],
)
def test_what_one_option_needs_stops_only_servers_with_it(changed, file, name, chosen, option):
    found = changed(file, name, "renamed")
    assert found.missing == missing_for_options(config()) == []
    (missing,) = missing_for_options(chosen)
    assert name in missing and missing.endswith(f" (needed for {option})")
    assert f"cannot be used with {option}" in describe_inspection(found)


def test_an_option_that_is_a_setting_is_needed_only_while_that_is_on(monkeypatch):
    needs = [table.Need(["vllm.envs"], "", "RENAMED", option="--new", setting="fused_on_gpu")]
    monkeypatch.setattr(table, "NEEDS", needs)
    monkeypatch.setattr(table, "GUARDS_NEEDS", needs)
    for value, missing in ("0", []), ("1", ["vllm.envs.RENAMED (needed for --new)"]):
        monkeypatch.setenv(settings.FUSED_GPU, value)
        assert missing_for_options(config()) == missing


@pytest.mark.parametrize(
    ("file", "name", "option"),
    [
        ("ir/ops/layernorm.py", "rms_norm", "--safe-float16"),
        ("renderers/online_renderer.py", "render_chat", "the doctor"),
    ],
)
def test_what_is_no_part_of_the_guard_is_checked_and_left_its_own_refusal(
    changed, monkeypatch, file, name, option
):
    monkeypatch.setenv(settings.FLOAT16, "1")
    found = changed(file, name, "renamed")
    assert list(found.missing_for_options) == [option]
    assert found.missing == missing_for_options(config()) == []


def test_a_server_without_options_parses_nothing_that_only_they_need(monkeypatch):
    read, read_bytes = set(), Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda path: read.add(path) or read_bytes(path))
    monkeypatch.setattr(inspection, "inspect_vllm", inspect_vllm.__wrapped__)
    assert inspection.inspect_vllm(table.GUARD).missing == missing_for_options(config()) == []
    assert VLLM / SCHEDULER in read
    others = "lora/worker_manager.py", "ir/ops/layernorm.py", "renderers/online_renderer.py"
    assert not read & {VLLM / file for file in others}


def test_a_server_without_options_imports_nothing_that_only_they_need():
    optional = {module for need in table.GUARDS_NEEDS for module in need.modules}
    optional -= {m for need in table.NEEDS if need.option == table.GUARD for m in need.modules}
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
