"""The command with no model, which checks the table, and its refusal of bad input."""

import importlib.metadata
import json
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

import vllm_safe_sampler
from vllm_safe_sampler.attach.inspection import Inspection
from vllm_safe_sampler.attach.table import TESTED_RELEASES
from vllm_safe_sampler.check.display import describe_inspection


def check(*args, python_flags=(), **env):
    command = [sys.executable, *python_flags, "-m", "vllm_safe_sampler.check", *args]
    return subprocess.run(command, env={**os.environ, **env}, capture_output=True, text=True)


def test_installed_vllm_passes_without_being_imported():
    result = check("--json", python_flags=["-X", "importtime"])
    report = json.loads(result.stdout)
    assert (result.returncode, report["missing"]) == (0, [])
    assert report["version"] == importlib.metadata.version("vllm")
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "vllm_safe_sampler.attach.inspection" in imported
    assert not imported & {"vllm", "torch"}


def test_vllm_without_our_seams_gives_1_and_names_them(tmp_path):
    (tmp_path / "vllm").mkdir()
    (tmp_path / "vllm" / "__init__.py").touch()
    result = check(PYTHONPATH=str(tmp_path))
    assert result.returncode == 1
    for text in "cannot be protected", "Scheduler.update_from_output", TESTED_RELEASES:
        assert text in result.stdout


@pytest.mark.parametrize("args", [[], ["model"]])
def test_no_vllm_gives_2(tmp_path, args):
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if not entry.name.startswith("vllm"):
            (tmp_path / entry.name).symlink_to(entry)
    (tmp_path / "vllm_safe_sampler").symlink_to(vllm_safe_sampler.__path__[0])
    result = check(*args, python_flags=["-S"], PYTHONPATH=str(tmp_path))
    assert result.returncode == 2
    assert "vLLM is not installed" in result.stderr


def test_untested_release_and_lost_speedup_are_told():
    text = describe_inspection(
        Inspection("9.0.0", False, 50, [], {}, {"fusion": ["Sampler.sample"]})
    )
    for part in "has all that protection needs", "only fusion: Sampler.sample", TESTED_RELEASES:
        assert part in text


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ("--safe-sampler-policy=lax", "must be one of"),
        ("--config=absent.yaml", "cannot read absent.yaml"),
    ],
)
def test_bad_option_gives_2_and_the_cause(option, cause):
    result = check("model", option, "--json")
    assert result.returncode == 2
    assert cause in json.loads(result.stdout)["error"]
