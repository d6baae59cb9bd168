"""What `--safe-float16` adds to a step. One engine runs eagerly, with and without it in turn."""

import copy
import os
import statistics
import time
from argparse import Namespace
from collections.abc import Callable, Iterator

import torch

from bench.engine import BATCHES, MODEL, in_confined_process
from bench.report import Table, duration

# Requests, the tokens in each prompt, and how many pairs of steps are timed.
CASES = {f"Decode, batch {size}": (size, 16, 100) for size in BATCHES}
PREFILL = "Prefill, 128 tokens"
CASES[PREFILL] = (1, 128, 15)


def run(options: Namespace) -> Iterator[Table]:
    results = in_confined_process(measure, options.device)
    rows = [[case, duration(step), f"{added:+.1%}"] for case, (step, added) in results.items()]
    yield Table("A step of SmolLM2-135M in float16", ["Step", "Plain", "With the flag"], rows)


def measure() -> dict[str, tuple[float, float]]:
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    from vllm import LLM, SamplingParams

    from vllm_safe_sampler.float16.startup import scale_rank

    options = {"enforce_eager": True, "enable_prefix_caching": False, "async_scheduling": False}
    llm = LLM(MODEL, dtype="float16", max_model_len=256, **options)
    engine, (model,) = llm.llm_engine, llm.apply_model(lambda model: model)
    use_plain = _snapshot(model)
    llm.collective_rpc(scale_rank)
    use_scaled = _snapshot(model)

    results = {}
    for case, (size, length, num_pairs) in CASES.items():
        # A prefill is a request's only step. Others get one step more, which is not timed.
        params = SamplingParams(temperature=0, ignore_eos=True, max_tokens=1)
        prompt = {"prompt_token_ids": list(range(1000, 1000 + length))}
        if case != PREFILL:
            params.max_tokens += 2 * num_pairs
            for number in range(size):
                engine.add_request(str(number), prompt, params)
            engine.step()
        times: dict[Callable[[], None], list[float]] = {use_plain: [], use_scaled: []}
        for pair in range(num_pairs):
            for use in list(times)[:: (-1) ** pair]:
                use()
                if case == PREFILL:
                    engine.add_request("prefill", prompt, params)
                start = time.perf_counter()
                assert len(engine.step()) == size
                times[use].append(time.perf_counter() - start)
        ratios = [scaled / plain for plain, scaled in zip(*times.values(), strict=True)]
        results[case] = statistics.median(times[use_plain]), statistics.median(ratios) - 1
    return results


def _snapshot(model: torch.nn.Module) -> Callable[[], None]:
    """A function that puts back each module's present attributes, children and hooks."""
    saved = {
        module: {
            name: copy.copy(value) if isinstance(value, dict) else value
            for name, value in vars(module).items()
        }
        for module in model.modules()
    }

    def restore() -> None:
        for module, attributes in saved.items():
            module.__dict__ = attributes

    return restore
