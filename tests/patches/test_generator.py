import ast
import re
import shutil
import subprocess
import sys

import pytest

from tests.patches.releases import ROOT

DIFFS = sorted((ROOT / "patches").glob("*.diff"))


def generate_patches(root, *args):
    script = root / "scripts" / "generate-patches"
    return subprocess.run([sys.executable, script, *args], capture_output=True, text=True)


def test_no_diff_is_stale():
    check = generate_patches(ROOT, "--check")
    assert check.returncode == 0, check.stderr


def test_a_change_to_the_rule_reaches_every_diff(tmp_path):
    for folder in ("scripts", "patches", "vllm_safe_sampler"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    verdict = tmp_path / "vllm_safe_sampler" / "contract/verdict.py"
    verdict.write_text(verdict.read_text().replace("vocab_size // 100", "vocab_size // 7"))

    assert "is stale" in generate_patches(tmp_path, "--check").stderr
    assert generate_patches(tmp_path).returncode == 0
    assert generate_patches(tmp_path, "--check").returncode == 0
    for diff in DIFFS:
        assert "vocab_size // 7" in (tmp_path / "patches" / diff.name).read_text()


@pytest.mark.parametrize("diff", DIFFS, ids=lambda diff: diff.stem)
def test_the_generated_file_needs_only_torch_and_python_3_8(diff):
    hunk = diff.read_text().rpartition("@@\n")[2]
    module = ast.parse(re.sub(r"(?m)^\+", "", hunk), feature_version=(3, 8))
    imported = {node.module for node in ast.walk(module) if isinstance(node, ast.ImportFrom)}
    imported |= {node.names[0].name for node in ast.walk(module) if isinstance(node, ast.Import)}
    assert {name.partition(".")[0] for name in imported} - sys.stdlib_module_names == {"torch"}
