"""One table of the fused step beside its peers."""

from argparse import Namespace
from collections.abc import Iterable

import torch

from bench.inputs import kernels_for, make_params
from bench.peers import peers
from bench.report import OURS, Point, Table, duration, times
from bench.timing import race

# The work depends on the row and on the noise, so a time is the mean of at least this many draws.
_DRAWS = 16


def steps_for(rows: int) -> int:
    return -(-_DRAWS // rows)


def compare(
    name: str, settings: dict, cases: Iterable[tuple[str, list[torch.Tensor]]], options: Namespace
) -> Table:
    """Each case is a label and the batches that its steps take in turn."""
    results = {label: _measure(batches, settings, options) for label, batches in cases}
    rivals = [rival for rival in next(iter(results.values())) if rival not in (OURS, "read")]
    table = Table(f"{name.capitalize()}, guard included", ["Logits", "Time", "Bare reads", *rivals])
    for label, best in results.items():
        ours, read = best[OURS], best.pop("read")
        speedups = [times(best[rival] / ours) for rival in rivals]
        table.rows.append([label, duration(ours), times(ours / read), *speedups])
        table.points += [Point(name, who, seconds / read) for who, seconds in best.items()]
    worst = {
        rival: min((best[rival] / best[OURS], label) for label, best in results.items())
        for rival in rivals
    }
    table.rows.append(["Lowest speed-up", "", "", *(times(ratio) for ratio, _ in worst.values())])
    first, *_, last = 2 * [*results]
    table.key_rows = {first, last, *(label for _, label in worst.values()), table.rows[-1][0]}
    return table


def _measure(batches: list[torch.Tensor], settings: dict, options: Namespace) -> dict[str, float]:
    fused_sample = kernels_for(options.device).fused_sample
    params = [make_params(logits, **settings) for logits in batches]
    bits = [logits.view(torch.int16) for logits in batches]
    calls = {
        "read": lambda step: bits[step].amax(),
        OURS: lambda step: fused_sample(batches[step], params[step], flat_is_dead=True),
        **peers(batches, settings, options),
    }
    return race(calls, options.device, len(batches), seconds=0.15)
