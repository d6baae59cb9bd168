"""Time the safe sampler beside its peers. Options after `--` go to the GPU sections' engines."""

import argparse
import os
import platform
import re
import sys
from importlib import import_module
from pathlib import Path

import torch

from bench.report import markdown, plot, write_section
from scripts.harness.engine_options import split_off

DEFAULT_SECTIONS = ["guard", "greedy", "sampling", "standalone"]
# These start an engine or take many minutes.
SECTIONS = [*DEFAULT_SECTIONS, "library", "exactness", "sampler", "overhead", "upkeep"]
SECTIONS += ["float16_accuracy", "float16_cost", "launch", "audits"]
CPU_ONLY = ["greedy", "sampling", "sampler"]
GPU_ONLY = ["step", "throughput"]
SECTIONS += GPU_ONLY


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/benchmark", description=__doc__)
    parser.add_argument(
        "sections",
        nargs="*",
        metavar="SECTION",
        help=f"all, or any of {', '.join(SECTIONS)} "
        f"(default: {' '.join(DEFAULT_SECTIONS)}; on a GPU, {' '.join(GPU_ONLY)})",
    )
    parser.add_argument(
        "--device",
        choices=["cpu", "cuda", "interpreter"],
        default="cuda" if torch.cuda.is_available() else "cpu",
        help="interpreter rehearses the GPU run on tiny inputs, and measures nothing",
    )
    parser.add_argument("--llama", type=Path, help="libllama.so, to time llama.cpp as a peer")
    parser.add_argument("--markdown", type=Path, help="a page whose marked tables are rewritten")
    parser.add_argument("--plot", type=Path, help="where to save the plot of greedy and sampling")
    own, for_vllm = split_off(sys.argv[1:])
    options = parser.parse_args(own)
    options.engine_options = for_vllm

    on_cpu = options.device == "cpu"
    possible = [name for name in SECTIONS if name not in (GPU_ONLY if on_cpu else CPU_ONLY)]
    names = options.sections or (DEFAULT_SECTIONS if on_cpu else GPU_ONLY)
    options.sections = possible if names == ["all"] else names
    if unknown := [name for name in options.sections if name not in possible]:
        choices = ", ".join(possible)
        parser.error(f"no section {unknown[0]!r} on {options.device}; choose from {choices}")
    for path in options.llama, options.markdown:
        if path and not path.is_file():
            parser.error(f"no such file: {path}")
    if options.plot and not {"greedy", "sampling"} <= set(options.sections):
        parser.error("--plot needs the sections greedy and sampling")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no GPU")
    if options.device != "cuda":
        os.environ["TRITON_INTERPRET"] = "1"
    return options


def describe_machine(device: str) -> str:
    if device == "interpreter":
        return "A rehearsal under Triton's interpreter. It says nothing about a GPU."
    if device == "cuda":
        return f"{torch.cuda.get_device_name()}, torch {torch.__version__}"
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    name = model[1] if model else platform.machine()
    vectors = torch.backends.cpu.get_cpu_capability()
    return f"{name} ({vectors}), {torch.get_num_threads()} threads, torch {torch.__version__}"


def main() -> None:
    options = parse_options()
    print(describe_machine(options.device), end="\n\n", flush=True)
    points, targets_met = [], []
    is_rehearsal = options.device == "interpreter"
    for name in options.sections:
        torch.manual_seed(0)
        texts = []
        for table in import_module(f"bench.{name}").run(options):
            if is_rehearsal and name in [*GPU_ONLY, "audits"]:
                table = table.without_figures()
            targets_met += table.targets_met
            texts.append(markdown(table.for_the_docs()))
            points += table.points
            print(markdown(table), end="\n\n", flush=True)
        if options.markdown and texts:
            write_section(options.markdown, name, "\n\n".join(texts))
    if targets_met and is_rehearsal:
        print(f"{len(targets_met)} targets, none measured")
    elif targets_met:
        print(f"{sum(targets_met)} of {len(targets_met)} targets met")
    if options.plot:
        plot(points, describe_machine(options.device), options.plot)


main()
