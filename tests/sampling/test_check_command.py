"""scripts/gpu-check, rehearsed in an environment that holds only what it says it needs."""

import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

COMMAND = Path(__file__).parents[2] / "scripts/gpu-check"
INSTALLED = Path(sysconfig.get_path("purelib"))
BARE = """
    torch torchgen functorch nvidia filelock fsspec jinja2 markupsafe mpmath networkx sympy
    typing_extensions.py triton numpy pytest _pytest py.py iniconfig packaging pluggy pygments
"""


@pytest.mark.slow
def test_tests_and_benchmark_run_without_any_other_package(tmp_path):
    venv.create(tmp_path, symlinks=True)
    (packages,) = tmp_path.glob("lib/*/site-packages")
    for name in BARE.split():
        (packages / name).symlink_to(INSTALLED / name)
    # The kernel tests run elsewhere in this suite; here it is enough that they import.
    settings = {"PYTEST_ADDOPTS": "--collect-only", "PYTHONPATH": "", "TRITON_INTERPRET": "1"}
    output = subprocess.check_output(
        [tmp_path / "bin/python", COMMAND, INSTALLED, "--", "greedy"],
        env=os.environ | settings | {"CUDA_VISIBLE_DEVICES": ""},
        text=True,
    )
    assert "test_tokens_are_those_of_stock_vllm[gpu]" in output
    assert "vLLM, Triton" in output


def test_a_folder_without_vllm_is_named(tmp_path):
    result = subprocess.run([sys.executable, COMMAND, tmp_path], capture_output=True, text=True)
    assert result.returncode == 1
    assert f"No vLLM sources in {tmp_path}" in result.stderr
