"""Tokens a second through the whole engine, under each setting, beside policy `off`."""

import contextlib
import statistics
import sys
import time
import traceback
from argparse import Namespace
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from bench.dummy_engine import SHAPES, SHRUNKEN, DummyEngine, Shape, dummy_engine
from bench.inputs import SETTINGS
from bench.report import Table
from vllm_safe_sampler import settings

PROMPT_TOKENS = 16
_SPARE_BYTES = 5 << 29  # An engine's CUDA context, activations and graphs.


class Mode(NamedTuple):
    variables: dict[str, str]
    sampler: str
    keywords: dict[str, str]


OFF, FLOAT16 = "`off`", "`--safe-float16`"
MODES = {
    OFF: Mode({settings.POLICY: "off"}, "Sampler", {}),
    "guard": Mode({settings.FUSED_GPU: "0"}, "SafeSampler", {}),
    "fused": Mode({settings.FUSED_GPU: "1"}, "FusedSampler", {}),
    FLOAT16: Mode(
        {settings.FUSED_GPU: "0", settings.FLOAT16: "1"}, "SafeSampler", {"dtype": "float16"}
    ),
}
TOP_P = SETTINGS["top-p 0.9"]
CASES = {
    "128, top-p": (128, TOP_P),
    "128, greedy": (128, {"temperature": 0}),
    "1, top-p": (1, TOP_P),
}
# The least share of `off`'s rate, for the guard and the fused step.
TARGETS = {("0.6B", "128, top-p"): 1.05, **{("8B", case): 0.995 for case in CASES}}


class Size(NamedTuple):
    max_requests: int
    new_tokens: int
    rounds: int


FULL_SIZE, REHEARSAL_SIZE = Size(128, 96, 5), Size(2, 2, 1)
# By case and mode: tokens a second in each round.
Rates = dict[tuple[str, str], list[float]]


def run(options: Namespace) -> Iterator[Table]:
    failed = []
    for name, shape in SHAPES.items():
        rates: Rates = {}
        if options.device == "cuda":
            size, at_once = FULL_SIZE, _engines_that_fit(shape)
        else:
            shape, size, at_once = SHRUNKEN, REHEARSAL_SIZE, len(MODES)
        if not at_once:
            sys.exit(f"The {name} shape does not fit in this GPU's free memory.")
        for first in range(0, len(MODES), at_once):
            rates |= _take_turns(shape, [*MODES][first : first + at_once], size, options)
        failed += [f"{name} under {it}" for it in MODES if it not in {mode for _, mode in rates}]
        yield rates_table(name, rates)
    if failed:
        sys.exit(f"Not measured: {', '.join(failed)}. The errors are above.")


def rates_table(shape: str, rates: Rates) -> Table:
    header = ["Requests: setting", "Tokens a second", "Spread", f"Of {OFF}", "Target"]
    table = Table(f"Through the engine, {shape} shape", header)
    for case, mode in ((case, mode) for case in CASES for mode in MODES if (case, mode) in rates):
        rounds, share, verdict = rates[case, mode], "", ""
        rate = statistics.median(rounds)
        if mode != OFF and (case, OFF) in rates:
            ratio = rate / statistics.median(rates[case, OFF])
            share = f"{ratio:.1%}"
            if mode != FLOAT16 and (target := TARGETS.get((shape, case))):
                verdict = table.target(f"{target:.1%}", ratio >= target)
        spread = (max(rounds) - min(rounds)) / rate
        table.rows.append([f"{case}: {mode}", f"{rate:,.0f}", f"{spread:.1%}", share, verdict])
    return table


def _engines_that_fit(shape: Shape) -> int:
    each = shape.weight_bytes() + shape.cache_bytes(FULL_SIZE.max_requests) + _SPARE_BYTES
    return torch.cuda.mem_get_info()[0] // each


def _take_turns(shape: Shape, modes: list[str], size: Size, options: Namespace) -> Rates:
    """The engines start together and run in turn, so that a drift in the GPU's clock hits all."""
    with contextlib.ExitStack() as stack:
        engines = {
            mode: stack.enter_context(
                dummy_engine(
                    shape, size.max_requests, options, MODES[mode].variables, **MODES[mode].keywords
                )
            )
            for mode in modes
        }
        ready = [mode for mode in modes if _warms_up(engines[mode], mode, size, options.device)]
        rates: Rates = defaultdict(list)
        for case in CASES:
            for turn in range(size.rounds):
                for mode in ready[:: (-1) ** turn]:
                    rates[case, mode].append(engines[mode].call(tokens_a_second, case, size))
        return rates


def _warms_up(engine: DummyEngine, mode: str, size: Size, device: str) -> bool:
    """One setting that fails must not cost the others their figures."""
    try:
        sampler = engine.call(_sampler_name)
        # A kernel that fails its self-check is replaced. On a CPU, the step is always fused.
        if device == "cuda" and sampler != MODES[mode].sampler:
            raise RuntimeError(f"Under {mode}, the engine samples with {sampler}.")
        for case in CASES:
            engine.call(tokens_a_second, case, size._replace(new_tokens=min(8, size.new_tokens)))
    except Exception:
        traceback.print_exc()
        return False
    return True


def _sampler_name(llm: Any) -> str:
    return llm.collective_rpc("sampler_name")[0]


def tokens_a_second(llm: Any, case: str, size: Size) -> float:
    from vllm import SamplingParams

    num_requests, sampling = CASES[case]
    prompts = [
        {"prompt_token_ids": list(range(first, first + PROMPT_TOKENS))}
        for first in range(min(num_requests, size.max_requests))
    ]
    params = SamplingParams(
        max_tokens=size.new_tokens, ignore_eos=True, detokenize=False, **sampling
    )
    start = time.perf_counter()
    outputs = llm.generate(prompts, params, use_tqdm=False)
    seconds = time.perf_counter() - start
    for (answer,) in (output.outputs for output in outputs):
        mark = getattr(answer, "safe_sampler", None)
        if (answer.finish_reason, len(answer.token_ids), mark) != ("length", size.new_tokens, None):
            raise RuntimeError(f"A request met a fault, so its time means nothing: {answer} {mark}")
    return len(prompts) * size.new_tokens / seconds
