"""A diagnosis for the terminal, and as JSON."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.table import Column
from rich.text import Text

from vllm_safe_sampler.contract.messages import position_name
from vllm_safe_sampler.doctor.comparison import Comparison
from vllm_safe_sampler.doctor.diagnosis import LOW_HEADROOM, Diagnosis
from vllm_safe_sampler.doctor.results import Answer, BadOutput, BadWeight, Examination, Layer
from vllm_safe_sampler.doctor.served import display as served_display
from vllm_safe_sampler.doctor.served.results import NOT_STARTED
from vllm_safe_sampler.doctor.text import new_table, plain
from vllm_safe_sampler.float16 import FLAG

_MAX_LISTED, _MAX_QUOTED, _BAR_WIDTH = 10, 36, 20
_FLOAT16_MAX = 65_504


def as_json(value: Any) -> Any:
    """The `default` of `json.dumps`."""
    fields = (
        field.name for field in dataclasses.fields(value) if not field.metadata.get("internal")
    )
    return {name: getattr(value, name) for name in fields}


def show(console: Console, diagnosis: Diagnosis) -> None:
    run, reference = diagnosis.examined, diagnosis.reference
    console.print(plain(_title(run), "bold"))
    sections = {
        "Weights": _weights(run),
        "Probes": _probes(run.answers),
        f"Headroom below the {run.dtype} maximum, {_number(run.dtype_max)} (log scale)": _chart(
            run, "#" if console.options.ascii_only else "━"
        ),
    }
    if diagnosis.safe_float16 and (scaled := diagnosis.safe_float16.run):
        sections[f"With {FLAG}"] = _gain(run, scaled)
    if reference:
        sections[f"Against {_title(reference)}"] = _against(reference, diagnosis.comparisons)
    sections |= served_display.sections(diagnosis.served)
    for heading, parts in sections.items():
        console.print(plain(f"\n{heading}", "bold"))
        for part in parts:
            console.print(Padding.indent(part, 2))
    verdict = ("Healthy.", "bold green") if diagnosis.healthy else ("Fault.", "bold red")
    if diagnosis.cause == NOT_STARTED:
        verdict = "Incomplete.", "bold yellow"
    # Unwrapped, so that a flag in it can be copied and searched for.
    console.print(
        Text.assemble("\n", verdict, " ", plain(diagnosis.recommendation)), soft_wrap=True
    )


def _title(run: Examination) -> str:
    ranks = f"{run.num_ranks} ranks" if run.num_ranks > 1 else None
    flag = FLAG if run.is_scaled else None
    return ", ".join(filter(None, (run.model, run.dtype, flag, run.quantization, ranks)))


def _weights(run: Examination) -> Iterator[RenderableType]:
    bad = list(map(_bad_weight, run.bad_weights))
    missing = [f"not in the checkpoint: {name}" for name in run.missing_weights or ()]
    for lines in missing, bad:
        yield from (plain(line, "red") for line in lines[:_MAX_LISTED])
        if len(lines) > _MAX_LISTED:
            yield plain(f"and {len(lines) - _MAX_LISTED:,} more, which --json lists")
    if run.missing_weights is None:
        yield plain("this loader does not say whether any are missing", "yellow")
    if not bad and not missing:
        yield plain("all finite" if run.missing_weights is None else "all finite, and none missing")


def _bad_weight(weight: BadWeight) -> str:
    adapter = f", adapter {weight.adapter!r}" if weight.adapter else ""
    return f"rank {weight.rank}{adapter}: {weight.description}"


def _probes(answers: list[Answer]) -> Iterator[RenderableType]:
    table = new_table("probe", Column("tokens", justify="right"), Column("result", overflow="fold"))
    for answer in answers:
        tokens = f"{answer.prompt_length:,} + {len(answer.token_ids):,}"
        table.add_row(plain(answer.probe), tokens, _result(answer))
    yield table


def _result(answer: Answer) -> Text:
    if answer.first_bad_output:
        result = _first_bad(answer.first_bad_output, answer.prompt_length)
        return plain(result + ("; gone when recomputed" if answer.healed else ""), "red")
    if answer.error:
        return plain(answer.error, "red")
    if answer.loop_length:
        ending = _quoted(answer.text[-_MAX_QUOTED // 2 :])
        return plain(f"finite, but ends in a {answer.loop_length}-token loop: {ending}", "yellow")
    return plain(f"finite: {_quoted(answer.text)}" if answer.token_ids else "finite")


def _first_bad(output: BadOutput, prompt_length: int) -> str:
    what = " and ".join(["NaN"] * output.has_nan + ["infinity"] * output.has_inf)
    ranks = f"rank{'s' * (len(output.ranks) > 1)} {', '.join(map(str, output.ranks))}"
    where = "" if output.position is None else f", {position_name(output.position, prompt_length)}"
    return f"first {what} in {output.module} ({ranks}{where})"


def _chart(run: Examination, block: str) -> Iterator[RenderableType]:
    numbers = (Column(name, justify="right", no_wrap=True) for name in ("peak", "headroom"))
    table = new_table(Column("layer", overflow="fold"), *numbers, Column("", no_wrap=True))
    for layer in run.layers:
        table.add_row(plain(layer.name), *_headroom(layer, run.dtype_max, block))
    yield table
    yield from _peak(run, "The")


def _peak(run: Examination, whose: str) -> Iterator[RenderableType]:
    if all(layer.is_finite for layer in run.layers):
        highest = run.tightest_layer
        beyond = " float16 cannot hold that." * (highest.peak > _FLOAT16_MAX)
        yield plain(f"{whose} peak, {_number(highest.peak)}, is in {highest.module}.{beyond}")


def _gain(run: Examination, scaled: Examination) -> Iterator[RenderableType]:
    failed = {answer.probe for answer in run.faulty_answers + scaled.faulty_answers}
    if failed:
        yield from _probes([answer for answer in scaled.answers if answer.probe in failed])
        yield plain("")
    numbers = (Column(name, justify="right", no_wrap=True) for name in ("without it", "with it"))
    table = new_table(Column("headroom", overflow="fold"), *numbers)
    before = {layer.name: _times(layer) for layer in run.layers}
    for layer in scaled.layers:
        table.add_row(plain(layer.name), before.get(layer.name, ""), _times(layer))
    yield table


def _times(layer: Layer) -> str:
    if not layer.is_finite:
        return "none"
    return "" if layer.headroom is None else f"{_number(layer.headroom)}x"


def _headroom(layer: Layer, dtype_max: float, block: str) -> tuple[str, str, Text]:
    if not layer.is_finite:
        return "", _times(layer), plain("not finite", "red")
    if layer.headroom is None:
        return "", "", plain("")
    length = math.ceil(_BAR_WIDTH * min(1, math.log(layer.headroom, dtype_max)))
    bar = plain(block * length, "yellow" if layer.headroom < LOW_HEADROOM else "green")
    return _number(layer.peak), _times(layer), bar


def _against(reference: Examination, comparisons: list[Comparison]) -> Iterator[RenderableType]:
    if reference.bad_weights or reference.missing_weights:
        yield from _weights(reference)
    table = new_table("probe", Column("result", overflow="fold"))
    for comparison, answer in zip(comparisons, reference.answers, strict=True):
        has_tokens = answer.token_ids or comparison.parts_at is not None
        notes = [_parting(comparison) if has_tokens else "no tokens to compare"]
        if comparison.loops and comparison.reference_loops:
            notes.append("both loop")
        elif comparison.loops or comparison.reference_loops:
            notes.append(f"only the {'model' if comparison.loops else 'reference'} loops")
        if answer.first_bad_output:
            bad = _first_bad(answer.first_bad_output, answer.prompt_length)
            notes.append(f"the reference has its {bad}")
        table.add_row(plain(comparison.probe), plain("; ".join(notes)))
    yield table
    yield from _peak(reference, "The reference's")


def _parting(comparison: Comparison) -> str:
    if comparison.parts_at is None:
        return "the same tokens"
    ours, theirs = (
        "nothing" if token is None else _quoted(token)
        for token in (comparison.token, comparison.reference_token)
    )
    tie = ", a near tie" if comparison.near_tie else ""
    position = f"output position {comparison.parts_at}"
    return f"parts at {position}: {ours} where the reference has {theirs}{tie}"


def _quoted(text: str) -> str:
    return repr(text[:_MAX_QUOTED]) + "..." * (len(text) > _MAX_QUOTED)


def _number(value: float) -> str:
    if value >= 1e6:
        return f"{value:.1e}"
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
