"""The runs as served, for the terminal."""

from collections.abc import Iterator

from rich.console import RenderableType
from rich.table import Column
from rich.text import Text

from vllm_safe_sampler.doctor.served import advice
from vllm_safe_sampler.doctor.served.results import Round, Run, Served
from vllm_safe_sampler.doctor.served.switches import titles
from vllm_safe_sampler.doctor.text import new_table, plain


def sections(served: Served | None) -> dict[str, Iterator[RenderableType]]:
    found = {"As served": _as_served(served)}
    if served and len(served.runs) > 1:
        found["With options switched off"] = _search(served.runs[1:])
    return found


def _as_served(served: Served | None) -> Iterator[RenderableType]:
    if served is None or served.refusal:
        yield plain(f"not run: {served.refusal if served else 'cure this fault first'}", "yellow")
        return
    run = served.runs[0]
    yield plain(f"on: {titles(run.on) or 'none of the options that the doctor can switch off'}")
    if run.left_out:
        yield plain(f"left out: {', '.join(run.left_out)}")
    counts = "requests", "batch", "cached", "decoded", "drafts accepted"
    numbers = (Column(name, justify="right") for name in counts)
    table = new_table("round", *numbers, Column("result", overflow="fold"))
    for round_ in run.rounds:
        table.add_row(plain(round_.name), *_counts(round_), _result(round_))
    if run.rounds:
        yield table
    if run.crash:
        yield plain(f"a crash: {run.crash}", "red")
    yield from (plain(f"not checked: {gap}", "yellow") for gap in served.unchecked)


def _counts(round_: Round) -> list[str]:
    counts = round_.num_requests, round_.largest_batch, round_.cached_tokens, round_.decoded_tokens
    drafts = f"{round_.accepted_tokens:,} of {round_.drafted_tokens:,}"
    return [*(f"{count:,}" for count in counts), drafts if round_.drafted_tokens else ""]


def _result(round_: Round) -> Text:
    notes = _audits([round_])
    if round_.largest_gap is not None:
        notes.append(f"largest gap {round_.largest_gap:g}")
    notes += [f"{probe}: {advice.FAULTS.get(it, it)}" for probe, it in round_.faults.items()]
    style = "red" if round_.has_fault else "yellow" if round_.skipped else ""
    return plain("; ".join(notes) or "finite", style)


def _audits(rounds: list[Round]) -> list[str]:
    counts = {
        "mismatched": sum(round_.mismatches for round_ in rounds),
        "matched": sum(round_.matches for round_ in rounds),
        f"skipped{advice.why_skipped(rounds)}": sum(sum(it.skipped.values()) for it in rounds),
    }
    return [f"{count} {outcome}" for outcome, count in counts.items() if count]


def _search(runs: list[Run]) -> Iterator[RenderableType]:
    table = new_table("off", Column("result", overflow="fold"))
    for run in runs:
        clean = plain("; ".join(["no fault", *_audits(run.rounds)]))
        result = plain(advice.symptoms(run), "red") if run.has_fault else clean
        table.add_row(titles(run.switched_off) or "nothing", result)
    yield table
