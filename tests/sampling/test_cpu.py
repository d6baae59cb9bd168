"""What only the CPU kernels have: threads, forks and a cache on disk."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import vllm_safe_sampler
from tests.sampling.backends import load_backend, mixed_params, random_logits
from vllm_safe_sampler.sampling import kernels

# Enough logits to start threads.
SCRIPT = """
import os, signal, sys, torch
from vllm_safe_sampler.library.standalone import sample

def check():
    logits = torch.eye(64, 4096, dtype=torch.float16)
    assert sample(logits, temperature=0)[0].tolist() == list(range(64))

torch.set_num_threads(3)
check()
"""


@pytest.fixture(autouse=True)
def cpu_kernels():
    load_backend("cpu")


def run(script, cwd=None, **environment):
    return subprocess.run(
        [sys.executable, "-c", SCRIPT + script],
        env=os.environ | environment,
        cwd=cwd,
        check=True,
        stdout=subprocess.PIPE,
        text=True,
        timeout=120,
    ).stdout


def test_tokens_do_not_depend_on_threads():
    logits, params = random_logits(40, 5000), mixed_params(40, 5000)

    def draw(threads):
        torch.set_num_threads(threads)
        return kernels.fused_sample(logits, params)[0].tolist()

    original = torch.get_num_threads()
    try:
        expected = draw(1)
        with ThreadPoolExecutor(4) as pool:
            assert list(pool.map(draw, [2, 3, 1, 2] * 2)) == [expected] * 8
    finally:
        torch.set_num_threads(original)


@pytest.mark.slow
def test_a_second_process_loads_the_cache_and_can_fork():
    output = run(
        """
if os.fork() == 0:
    signal.alarm(30)
    check()
    os._exit(torch.get_num_threads())
assert os.waitstatus_to_exitcode(os.wait()[1]) == torch.get_num_threads() == 3
check()
assert "triton" not in sys.modules and "vllm" not in sys.modules
""",
        NUMBA_DEBUG_CACHE="1",
    )
    assert "data loaded" in output
    assert "data saved" not in output


@pytest.mark.slow
def test_a_plain_cpu_with_nowhere_to_write_a_cache_still_samples(tmp_path):
    package = tmp_path / "vllm_safe_sampler"
    source = Path(vllm_safe_sampler.__file__).parent
    shutil.copytree(source, package, ignore=shutil.ignore_patterns("__pycache__"))
    # A file in the way stops root too, which permissions would not.
    blocked = package / "sampling" / "cpu" / "__pycache__"
    blocked.touch()
    output = run(
        "print(sys.modules['vllm_safe_sampler'].__file__)",
        cwd=tmp_path,
        XDG_CACHE_HOME=str(blocked),
        NUMBA_CACHE_DIR=str(blocked),
        NUMBA_CPU_NAME="generic",
        NUMBA_DEBUG_CACHE="1",
    )
    assert output.strip() == str(package / "__init__.py")


@pytest.mark.slow
@pytest.mark.parametrize(
    "breakage",
    ["sys.modules['numba'] = None", "torch._C.__file__ = 'libm.so.6'"],
    ids=["no numba", "no OpenMP"],
)
def test_the_reference_takes_over_from_a_kernel_that_cannot_load(breakage):
    script = f"""
import sys, torch
from vllm_safe_sampler import sample, sanitize_probs
{breakage}
rows = torch.tensor([[0, torch.nan, 1, 0]])
print(*[it.item() for it in (*sample(rows, top_k=1), sanitize_probs(rows)[1], rows[0, 1])])
"""
    child = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert child.stdout == "2 1 1 nan\n", child.stderr
    (line,) = child.stderr.splitlines()
    assert "the CPU kernels cannot be loaded; using slower plain torch" in line
