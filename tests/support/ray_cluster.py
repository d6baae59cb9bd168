"""A real local Ray cluster, started from an environment that has vLLM but not this package."""

import os
import secrets
import subprocess
import sysconfig
import tempfile
import venv
from pathlib import Path

import pytest

from scripts.harness.server import SPAWN, free_port, process_group, python_path, wait_until


def environment_without_us(folder, keep=None):
    """A virtual environment that links to every installed package but ours and wrapt."""
    venv.create(folder, symlinks=True)
    site = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if not any(name in entry.name for name in {"vllm_safe_sampler", "wrapt"} - {keep}):
            (site / entry.name).symlink_to(entry)
    return str(Path(folder, "bin", "python"))


@pytest.fixture(scope="module")
def ray_cluster():
    """The variables with which a driver finds the cluster."""
    # Not under pytest's folder: Ray's socket paths must be short.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        python, port = environment_without_us(f"{folder}/env"), free_port()
        lacks_us = subprocess.run(
            [python, "-c", "import vllm_safe_sampler"], cwd=folder, check=False
        )
        assert lacks_us.returncode
        access = {**SPAWN, "RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(16)}
        ours = ("SAFE_", "TRITON_", "CUDA_VISIBLE_DEVICES")
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(ours)}
        # The node's own policy is wrong on purpose: the driver's must hold.
        env = {**inherited, **access, "PYTHONPATH": python_path(), "SAFE_SAMPLER_POLICY": "off"}
        command = [
            *(python, "-m", "ray.scripts.scripts", "start", "--head", "--block", f"--port={port}"),
            *(
                "--node-ip-address=127.0.0.1",
                "--num-gpus=2",
                "--num-cpus=4",
                f"--temp-dir={folder}",
            ),
            *("--include-dashboard=false", "--disable-usage-stats"),
            "--object-store-memory=100000000",
        ]
        log = Path(folder, "log")
        with (
            log.open("w") as sink,
            process_group(command, env=env, cwd=folder, stdout=sink, stderr=sink) as head,
        ):
            wait_until(lambda: head.poll() is not None or "--block" in log.read_text(), 120)
            assert head.poll() is None, log.read_text()
            yield {**access, "RAY_ADDRESS": f"127.0.0.1:{port}"}
