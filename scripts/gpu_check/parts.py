"""What the GPU check runs, most valuable first."""

import shlex
import sys
from collections.abc import Callable
from dataclasses import dataclass

from scripts.gpu_check.steps import Step
from scripts.harness import engine_options
from vllm_safe_sampler import settings

# Longer tracebacks show each function's arguments, among them the whole environment.
PYTEST = [sys.executable, "-m", "pytest", "-v", "--tb=short", "-rfEs", "--disable-warnings"]
PYTEST += ["-p", "no:cacheprovider"]
TESTS_PASSED = r"^=+ (.*\d+ passed.*) in \d"
TARGETS_TOLD = r"^(\d+ .*targets.*)$"

SAMPLERS = {"guard": {settings.FUSED_GPU: "0"}, "fused": {settings.FUSED_GPU: "1"}}
# Small enough for many engines to share the GPU.
TINY_ENGINE = [
    "--async-scheduling",
    "--max-num-seqs=16",
    "--block-size=16",
    f"--kv-cache-memory-bytes={4 << 20}",
    "--gpu-memory-utilization=0.01",
]
NO_WAITING = {"VLLM_GPU_SYNC_CHECK": "error"}
SERVER_TESTS = ["test_healing.py", "test_errors.py", "test_readiness.py", "test_accounting.py"]
# A process for each, since a CUDA error spoils all that follows it.
FAULT_TESTS = {
    "server": [f"tests/e2e/server/{name}" for name in SERVER_TESTS],
    "offline": ["tests/e2e/test_offline.py", "tests/gpu_check/test_conditions.py"],
    "as stock": ["tests/e2e/test_modes.py", "-k", "(stock_tokens and default) or overflow"],
    "forced tokens": ["tests/e2e/test_forced_tokens.py"],
}
AUDIT_TESTS = "corrupt_rollouts or speculation"
# These choose their own sampler, or test what is the same with either.
TESTS_RUN_ONCE = {
    "contract": ["tests/e2e/test_triton_path.py", "-k", "TestContract"],
    "fallbacks": ["tests/e2e/test_triton_path.py", "-k", "not TestContract"],
    "speculation": ["tests/e2e/test_speculation.py"],
    "KV cache": ["tests/e2e/test_poisoning.py"],
    "audits": ["tests/audits/test_offline.py", "tests/audits/test_modes.py", "-k", AUDIT_TESTS],
}
KERNEL_TESTS = ["tests/sampling", "--ignore=tests/sampling/test_gpu_compilation.py"]
# Faulty rows, views and every filter, on few rows: a sanitized kernel is many times slower.
SANITIZED = (
    "faults_add_up or views_are_repaired or judged_and_repaired or flat_rows_follow "
    "or ties_and_masks or recheck_recentres or recheck_leaves"
)


@dataclass(frozen=True)
class Plan:
    is_rehearsal: bool
    jobs: int
    engine_options: list[str]

    @property
    def samplers(self) -> list[str]:
        return ["guard"] if self.is_rehearsal else [*SAMPLERS]  # On a CPU, both are the same.


def kernels(plan: Plan) -> list[Step]:
    # Those left out put a faulty kernel in place of the GPU's, and log what it gets wrong.
    chosen = "gpu and not is_caught and not failed_launch"
    tests = [*KERNEL_TESTS, "tests/library", "-k", chosen]
    # P shows what passing tests print: how many tokens differ from stock's.
    options = ["-rfEsP", f"-n{plan.jobs}", "--dist=worksteal"]
    return [Step("tests", [*PYTEST, *tests, *options], TESTS_PASSED)]


def drill(plan: Plan) -> list[Step]:
    command = [sys.executable, "-m", "scripts.gpu_check.drill", "--safe-sampler-audit=1"]
    command += [*TINY_ENGINE, *plan.engine_options]
    return [
        Step(sampler, command, r"^(\d+ held.*)\.$", SAMPLERS[sampler] | NO_WAITING)
        for sampler in plan.samplers
    ]


def faults(plan: Plan) -> list[Step]:
    # The drill covers torch.compile, which would double each engine's start.
    graphs = '--compilation-config={"mode":0,"cudagraph_mode":"FULL_DECODE_ONLY"}'
    options = shlex.join([*TINY_ENGINE, graphs, "--dtype=float32", *plan.engine_options])
    # The tests expect transformers' float32 answers, and Triton's attention would use TF32.
    variables = NO_WAITING | {"TRITON_F32_DEFAULT": "ieee", engine_options.VARIABLE: options}
    runs = [(name, tests, {}) for name, tests in TESTS_RUN_ONCE.items()]
    for sampler in plan.samplers:
        runs += [(f"{it}, {sampler}", FAULT_TESTS[it], SAMPLERS[sampler]) for it in FAULT_TESTS]
    return [
        Step(name, [*PYTEST, *tests], TESTS_PASSED, own | variables) for name, tests, own in runs
    ]


def timings(plan: Plan) -> list[Step]:
    return [_benchmark("step", plan)]


def throughput(plan: Plan) -> list[Step]:
    return [_benchmark("throughput", plan)]


def sanitizer(plan: Plan) -> list[Step]:
    tests = [*PYTEST, *KERNEL_TESTS, "-k", f"gpu and ({SANITIZED})"]
    # Within one of torch's cached blocks, no access is out of bounds.
    variables = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    if plan.is_rehearsal:
        return [Step("only its tests", tests, TESTS_PASSED, variables)]
    # Importing torch outlasts the launch timeout, and its probes of the driver are no errors.
    options = ["--error-exitcode=1", "--launch-timeout=0", "--report-api-errors=no"]
    options += ["--target-processes=application-only"]
    both = rf"{TESTS_PASSED}[\s\S]*^=+ (\w+ SUMMARY: .*)"
    return [
        Step(tool, ["compute-sanitizer", f"--tool={tool}", *options, *tests], both, variables)
        for tool in ("memcheck", "racecheck", "initcheck")
    ]


def _benchmark(section: str, plan: Plan) -> Step:
    device = "interpreter" if plan.is_rehearsal else "cuda"
    command = [sys.executable, "scripts/benchmark", section, f"--device={device}"]
    return Step(section, [*command, "--", *plan.engine_options], TARGETS_TOLD)


@dataclass(frozen=True)
class Part:
    steps: Callable[[Plan], list[Step]]
    weight: int  # Its share of the time that is left when its turn comes.


PARTS = {
    "kernels": Part(kernels, 7),
    "drill": Part(drill, 7),
    "faults": Part(faults, 7),
    "timings": Part(timings, 6),
    "throughput": Part(throughput, 10),
    "sanitizer": Part(sanitizer, 3),
}
