"""What audits cost an engine that is kept busy, beside two that do not audit."""

import contextlib
import itertools
import random
import time
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator
from typing import Any

from bench.dummy_engine import SHAPES, SHRUNKEN, Shape, dummy_engine
from bench.report import Table
from vllm_safe_sampler import settings

# The second shows how much two engines differ for no reason.
FRACTIONS = {"Off": 0, "Off, another engine": 0, "1%": 0.01, "10%": 0.1}
TARGET = 0.98
# By device: the model, requests in flight, turns, and requests that finish in a turn.
SIZES = {
    "cuda": (SHAPES["0.6B"], 64, 40, 256),
    "cpu": (Shape(576, 1536, 8, 9, 3, 64, 49_152), 16, 50, 8),
    "interpreter": (SHRUNKEN, 2, 1, 2),
}
PROMPT_TOKENS, NEW_TOKENS = 64, (8, 24)

# In each engine's own process, where they make the same requests.
_rng, _names = random.Random(0), map(str, itertools.count())


def run(options: Namespace) -> Iterator[Table]:
    shape, in_flight, turns, per_turn = SIZES[options.device]
    seconds = dict.fromkeys(FRACTIONS, 0.0)
    with contextlib.ExitStack() as stack:
        engines = {}
        for name, fraction in FRACTIONS.items():
            # Such an engine works only while it is being timed.
            variables = {settings.AUDIT: str(fraction), "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
            engines[name] = stack.enter_context(
                dummy_engine(shape, 2 * in_flight, options, variables)
            )
            engines[name].call(_warm_up, in_flight)
        before = {name: engine.call(_audits) for name, engine in engines.items()}
        for turn in range(turns):
            for name in [*engines][:: (-1) ** turn]:
                seconds[name] += engines[name].call(_serve, in_flight, per_turn)
        counts = {name: engine.call(_audits) - before[name] for name, engine in engines.items()}

    header = ["Audits", "Replayed", "Skipped", "Requests a second", "Of off", "Target"]
    table = Table(f"Throughput over {turns * per_turn:,} requests", header)
    for name, count in counts.items():
        replayed, skipped = count["match"] + count["mismatch"], count["skipped"]
        share = seconds["Off"] / seconds[name]
        verdict = table.target(f"{TARGET:.0%}", share >= TARGET) if name == "1%" else ""
        rate = turns * per_turn / seconds[name]
        table.rows.append(
            [name, str(replayed), str(skipped), f"{rate:.3g}", f"{share:.1%}", verdict]
        )
    yield table


def _warm_up(llm: Any, in_flight: int) -> None:
    from vllm import SamplingParams

    from vllm_safe_sampler import audit

    if settings.audits():  # The first audit also measures the replica's noise.
        audit(llm, llm.generate("a", SamplingParams(max_tokens=1, logprobs=0), use_tqdm=False))
    _serve(llm, in_flight, in_flight)


def _serve(llm: Any, in_flight: int, count: int) -> float:
    """A new request takes the place of each that finishes."""
    from vllm import SamplingParams

    engine, vocab_size = llm.llm_engine, llm.model_config.get_vocab_size()
    llm.to_finish = vars(llm).get("to_finish", 0) + count
    start = time.perf_counter()
    while llm.to_finish > 0:
        while engine.get_num_unfinished_requests() < in_flight:
            prompt = _rng.choices(range(vocab_size), k=PROMPT_TOKENS)
            length = _rng.randint(*NEW_TOKENS)
            params = SamplingParams(max_tokens=length, ignore_eos=True, detokenize=False)
            engine.add_request(next(_names), {"type": "token", "prompt_token_ids": prompt}, params)
        llm.to_finish -= sum(output.finished for output in engine.step())
    return time.perf_counter() - start


def _audits(llm: Any) -> Counter[str]:
    from vllm_safe_sampler import stats

    return Counter(stats(llm)["audits"])
