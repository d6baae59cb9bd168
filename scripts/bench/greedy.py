"""Greedy decoding, beside an argmax that checks nothing."""

from argparse import Namespace
from collections.abc import Iterator

import torch

from bench.compare import compare
from bench.inputs import grid, make_logits, shape_label
from bench.report import Table


def run(options: Namespace) -> Iterator[Table]:
    yield compare("greedy", {"temperature": 0}, _cases(options.device), options)


def _cases(device: str) -> Iterator[tuple[str, list[torch.Tensor]]]:
    shapes = grid(device)
    for rows, vocab in shapes:
        logits = make_logits("broad", rows, vocab, device)
        yield shape_label(logits), [logits]
    for rows, vocab in dict.fromkeys(shapes[:: len(shapes) // 3 + 1] + shapes[-1:]):
        logits = make_logits("broad", rows, vocab, device, torch.float32)
        yield f"{shape_label(logits)}, float32", [logits]
