"""Compiles what the launchers ask for, with no GPU: the interpreter accepts more than the compiler.

Triton reads TRITON_INTERPRET on import, so this file runs again as a child process without it.
"""

import itertools
import json
import os
import re
import runpy
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import triton

from scripts.harness.absent_gpu import pretend
from vllm_safe_sampler.sampling import gpu, reference
from vllm_safe_sampler.sampling.gpu import constants
from vllm_safe_sampler.sampling.rows import RowParams

pytestmark = pytest.mark.slow

ARCHITECTURES = [75, 80, 90]
# Name: dtype, vocabulary size and row stride.
MODELS = {
    "bfloat16": (torch.bfloat16, 151_936, 151_936),
    "float32": (torch.float32, 32_000, 32_000),
    "float16, odd": (torch.float16, 50_257, 50_304),
}
KERNELS = ["_guard_kernel", "_recheck_kernel", "summarize_kernel", "_choose_kernel"]


@pytest.fixture(scope="module")
def all_binaries():
    child = subprocess.run(
        [sys.executable, "-m", "tests.sampling.test_gpu_compilation"],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"TRITON_INTERPRET": "0", "SAFE_SAMPLER_NO_GPU": "0"},
        stdout=subprocess.PIPE,
        check=True,
    )
    return [SimpleNamespace(**json.loads(line)) for line in child.stdout.splitlines()]


@pytest.fixture(params=ARCHITECTURES, ids="sm_{}".format)
def binaries(request, all_binaries):
    found = [binary for binary in all_binaries if binary.architecture == request.param]
    assert found
    return found


def test_each_kernel_compiles_once_whatever_the_batch(binaries):
    compilations = Counter((binary.model, binary.kernel) for binary in binaries)
    assert compilations == Counter(itertools.product(MODELS, KERNELS))


def test_aligned_rows_are_read_16_bytes_at_a_time(binaries):
    for binary in binaries:
        assert binary.wide_loads or "odd" in binary.model, binary


def test_programs_fit_the_smallest_gpus_and_keep_their_tiles_in_registers(binaries):
    for binary in binaries:
        assert binary.shared_bytes <= 48 * 1024, binary
        assert binary.registers * binary.threads <= 64 * 1024, binary
        assert binary.stack_bytes <= 128, binary


def test_a_launch_compares_no_constant(binaries):
    for binary in binaries:
        assert not binary.compared_constants, binary


def test_a_changed_constant_does_not_get_the_old_binary(binaries, monkeypatch):
    for binary in binaries:
        assert constants.CHECKSUM in binary.constants_in_cache_key, binary
    assert runpy.run_path(constants.__file__)["CHECKSUM"] == constants.CHECKSUM
    monkeypatch.setattr(reference, "MAX_SCALED_LOGIT", 1.0)
    assert runpy.run_path(constants.__file__)["CHECKSUM"] != constants.CHECKSUM


def launch_as_a_server_would(dtype, vocab_size, row_stride):
    integers, floats = torch.zeros(40, dtype=torch.int64), torch.zeros(40, dtype=torch.float32)
    given, masked = integers.int(), integers.bool()
    for rows, start in [(16, 0), (1, 0), (7, 3)]:
        logits = torch.empty(40, row_stride, dtype=dtype)[start : start + rows, :vocab_size]
        gpu.guard(logits, flat_is_dead=rows == 1)
        gpu.recheck(logits, given[start:], masked[start:], keep_finite=rows == 1)
        longs, singles = integers[start:], floats[start:]
        options = [None, given[start:]], [None, singles], [None, singles], [None, given[start:]]
        for *filters, verdicts in itertools.product(*options):
            params = RowParams(longs, longs, singles, longs, *filters)
            gpu.fused_sample(logits, params, verdicts, flat_is_dead=rows == 1)


def describe(binary, cuobjdump):
    with tempfile.NamedTemporaryFile(suffix=".cubin", buffering=0) as cubin:
        cubin.write(binary.asm["cubin"])
        usage = subprocess.check_output([cuobjdump, "--dump-resource-usage", cubin.name], text=True)
    registers, stack_bytes = re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()
    compared = {name: value for (name, _), (value, _) in binary.src.fn.used_global_vals.items()}
    return {
        "kernel": binary.name,
        "compared_constants": [name for name in compared if not isinstance(compared[name], type)],
        "constants_in_cache_key": list(binary.src.constants.values()),
        "threads": 32 * binary.metadata.num_warps,
        "registers": int(registers),
        "stack_bytes": int(stack_bytes),
        "shared_bytes": binary.metadata.shared,
        "wide_loads": binary.asm["ptx"].count("ld.global.v4.b32"),
    }


def compile_everything():
    """Print one line for each binary. A launch only compiles, for a GPU that is just a name."""
    launched = []
    triton.JITFunction.__getitem__ = lambda kernel, grid: (
        lambda *args, **options: launched.append(
            kernel.run(*args, grid=grid, warmup=True, **options)
        )
    )
    for architecture, model in itertools.product(ARCHITECTURES, MODELS):
        pretend(architecture)
        launched.clear()
        launch_as_a_server_would(*MODELS[model])
        for binary in dict.fromkeys(launched):
            facts = describe(binary, triton.knobs.nvidia.cuobjdump.path)
            print(json.dumps({"architecture": architecture, "model": model, **facts}))


if __name__ == "__main__":
    compile_everything()
