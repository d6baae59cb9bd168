"""Temperature, top-p and top-k, on real logits and on rows from peaked to flat."""

from argparse import Namespace
from collections.abc import Iterator

import torch

from bench.compare import compare, steps_for
from bench.inputs import SETTINGS, SPREADS, make_logits, real_kinds, shape_label
from bench.report import Table


def run(options: Namespace) -> Iterator[Table]:
    for name, settings in SETTINGS.items():
        yield compare(name, settings, _cases(options.device), options)


def _cases(device: str) -> Iterator[tuple[str, list[torch.Tensor]]]:
    cases = [(kind, rows, 0) for kind in real_kinds(device) for rows in (1, 32)]
    # The corners and the middle, since the peers take seconds for each large batch.
    shapes = [(1, 32_000), (1, 262_144), (8, 131_072)]
    cases += [(kind, *shape) for kind in SPREADS for shape in shapes]
    cases += [("flat", 256, 32_000), ("flat", 64, 262_144)]
    for kind, rows, vocab in cases:
        batches = [make_logits(kind, rows, vocab, device) for _ in range(steps_for(rows))]
        yield f"{kind}, {shape_label(batches[0])}", batches
