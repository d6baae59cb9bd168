"""What the public `sample` adds to the fused step: checking its arguments and making seeds."""

from argparse import Namespace
from collections.abc import Iterator

import torch

from bench.inputs import SETTINGS, grid, kernels_for, make_logits, make_params, shape_label
from bench.report import Table, duration
from bench.timing import race
from vllm_safe_sampler.library.standalone import sample

SETTING = "top-k 50, top-p 0.9"


def run(options: Namespace) -> Iterator[Table]:
    columns = ["Fused step", "Scalars", "Scalars, seeded", "One value per row"]
    table = Table(f"`sample()` with {SETTING}", ["Logits", *columns])
    for rows, vocab in grid(options.device)[::4]:
        logits = make_logits("broad", rows, vocab, options.device)
        table.rows.append([shape_label(logits), *map(duration, _measure(logits, options.device))])
    yield table


def _measure(logits: torch.Tensor, device: str) -> list[float]:
    settings, fused_sample = SETTINGS[SETTING], kernels_for(device).fused_sample
    params = make_params(logits, **settings)
    per_row = {name: [value] * len(logits) for name, value in settings.items()}
    calls = {
        "fused": lambda _: fused_sample(logits, params),
        "scalars": lambda _: sample(logits, **settings),
        "seeded": lambda _: sample(logits, **settings, seed=1),
        "per row": lambda _: sample(logits, **per_row),
    }
    return list(race(calls, device).values())
