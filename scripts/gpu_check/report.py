"""Each part's report, and the table of them all."""

import platform
import shlex
import subprocess
import textwrap
from datetime import UTC, datetime
from importlib import metadata

import torch

import vllm_safe_sampler
from scripts.gpu_check.steps import Outcome, Result, assignments

REHEARSAL = "A rehearsal on the CPU. It says nothing about a GPU."
_PACKAGES = ("vllm", "torch", "triton", "flashinfer-python", "transformers")
_GPUS = "nvidia-smi --query-gpu=name,memory.total,driver_version --format=csv,noheader"


def describe_machine(variables: dict[str, str], is_rehearsal: bool) -> str:
    """Of the environment, it shows only the variables that the check itself sets."""
    installed = [it for name in _PACKAGES for it in metadata.distributions(name=name)]
    lines = [
        f"vllm-safe-sampler {vllm_safe_sampler.__version__}, {datetime.now(UTC):%F %R} UTC",
        f"Python {platform.python_version()}, "
        + ", ".join(f"{package.name} {package.version}" for package in installed),
    ]
    if is_rehearsal:
        lines.append(REHEARSAL)
    else:
        lines.append(f"Device: {torch.cuda.get_device_name()}, CUDA {torch.version.cuda}")
        lines.append(f"GPUs and driver: {subprocess.getoutput(_GPUS)}")
    return "\n".join([*lines, f"Every command runs under: {shlex.join(assignments(variables))}"])


def describe_result(result: Result, is_rehearsal: bool) -> str:
    title = f"{result.step.name}: {_verdict(result, is_rehearsal)} after {result.seconds:.0f} s"
    return f"\n\n## {title}\n\n$ {result.step.command}\n\n{result.output}"


def table_row(part: str, result: Result, is_rehearsal: bool) -> str:
    summary = textwrap.shorten(result.summary, 90, placeholder=" ...")
    verdict = _verdict(result, is_rehearsal)
    return f"{part:<11}{result.step.name:<22}{verdict:<12}{result.seconds:4.0f} s  {summary}"


def _verdict(result: Result, is_rehearsal: bool) -> str:
    return "rehearsed" if is_rehearsal and result.outcome == Outcome.PASSED else result.outcome
