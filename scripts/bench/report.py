"""Tables for the terminal and the docs, and the plot."""

import sys
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

OURS = "safe sampler"


class Point(NamedTuple):
    setting: str
    contender: str
    bare_reads: float


@dataclass
class Table:
    title: str
    header: list[str]
    rows: list[list[str]] = field(default_factory=list)
    note: str = ""
    points: list[Point] = field(default_factory=list)
    key_rows: set[str] = field(default_factory=set)  # The labels that the docs show, if not all.
    targets_met: list[bool] = field(default_factory=list)

    def target(self, text: str, is_met: bool) -> str:
        """Counts a target, and returns its cell."""
        self.targets_met.append(is_met)
        return f"{text}: {'met' if is_met else 'MISSED'}"

    def without_figures(self) -> "Table":
        """For a rehearsal, whose times would be taken for measurements."""
        rows = [[label, *["-"] * len(cells)] for label, *cells in self.rows]
        return replace(self, rows=rows)

    def for_the_docs(self) -> "Table":
        rows = [row for row in self.rows if row[0] in self.key_rows]
        return replace(self, rows=rows or self.rows)


def duration(seconds: float) -> str:
    return f"{_rounded(seconds * 1e3)} ms" if seconds >= 1e-3 else f"{_rounded(seconds * 1e6)} µs"


def times(ratio: float) -> str:
    return f"{_rounded(ratio)}x"


def _rounded(number: float) -> str:
    return f"{number:.1f}" if number < 9.95 else f"{number:,.0f}"


def markdown(table: Table) -> str:
    widths = [max(map(len, column)) for column in zip(table.header, *table.rows, strict=True)]
    rule = ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])]
    lines = [
        "| " + " | ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) + " |"
        for row in (table.header, rule, *table.rows)
    ]
    return f"**{table.title}**\n\n" + "\n".join(lines) + (f"\n\n{table.note}" if table.note else "")


def write_section(page: Path, name: str, text: str) -> None:
    opening, closing = f"<!-- {name} -->", f"<!-- /{name} -->"
    before, _, rest = page.read_text(encoding="utf-8").partition(opening)
    _, found, after = rest.partition(closing)
    if found:
        page.write_text(f"{before}{opening}\n{text}\n{closing}{after}", encoding="utf-8")
    else:
        print(f"{page} has no {opening} ... {closing} to fill", file=sys.stderr)


def plot(points: list[Point], machine: str, path: Path) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": ""})
    settings = list(dict.fromkeys(point.setting for point in points))
    contenders = list(dict.fromkeys(point.contender for point in points))
    figure, axes = plt.subplots(figsize=(9, 4.5), layout="constrained")
    for contender in contenders:
        reads, heights = [], []
        for level, setting in enumerate(settings):
            here = [point for point in points if point.setting == setting]
            lanes = list(dict.fromkeys(point.contender for point in here))
            for point in filter(lambda point: point.contender == contender, here):
                reads.append(point.bare_reads)
                heights.append(level + 0.17 * (lanes.index(contender) - (len(lanes) - 1) / 2))
        axes.plot(reads, heights, "o", markersize=5, alpha=0.6, label=contender)
    for level in range(1, len(settings)):
        axes.axhline(level - 0.5, color="0.85", linewidth=1)
    axes.set_yticks(range(len(settings)), settings)
    axes.invert_yaxis()
    axes.set(xscale="log", title=machine)
    axes.set_xlabel("Time, in bare reads of the logits. One dot for each shape and kind of logits.")
    axes.xaxis.set_major_formatter("{x:,g}")
    figure.legend(loc="outside lower center", ncols=len(contenders), frameon=False)
    figure.savefig(path, metadata={"Date": None})
