"""Prints the check of the table, and a drill's report."""

from rich.console import Console
from rich.table import Table
from rich.text import Text

from vllm_safe_sampler.attach.inspection import Inspection
from vllm_safe_sampler.attach.table import TESTED_RELEASES
from vllm_safe_sampler.check.results import Outcome, Report

_STYLES = {Outcome.HELD: "green", Outcome.BROKEN: "bold red", Outcome.NOT_PLANTED: "yellow"}


def describe_inspection(inspection: Inspection) -> str:
    if inspection.missing:
        verdict = "cannot be protected"
    elif options := inspection.missing_for_options:
        verdict = f"cannot be used with {' or '.join(options)}"
    else:
        verdict = "has all that protection needs"
    lines = [f"vLLM {inspection.version} {verdict} ({inspection.num_names} names checked)."]
    lines += [f"Missing: {name}" for name in inspection.missing]
    for option, names in inspection.missing_for_options.items():
        lines += [f"Missing for {option}: {name}" for name in names]
    for feature, names in inspection.lost.items():
        lines += [f"Missing, which costs only {feature}: {name}" for name in names]
    if inspection.missing or inspection.missing_for_options:
        lines.append(f"The tested releases are {TESTED_RELEASES}.")
    elif not inspection.tested:
        lines.append(
            f"The tested releases are {TESTED_RELEASES}. "
            "Before you serve on this one, run this command with your MODEL and options."
        )
    return "\n".join(lines)


def show(console: Console, report: Report) -> None:
    def say(text: str) -> None:
        console.print(Text(text), soft_wrap=True)

    say(
        f"{report.model} in {report.dtype} on vLLM {report.vllm}, policy {report.policy}, "
        f"engines: {report.num_engines}, ranks in each: {report.ranks_per_engine}"
    )
    if report.left_out:
        say(f"Left out of the drill: {', '.join(report.left_out)}")
    table = Table("Fault", "Promised", "Happened", "Result", show_lines=True)
    for column in table.columns:
        column.overflow = "fold"
    for check in report.checks:
        fault = check.fault + (f" (engine {check.engine})" if report.num_engines > 1 else "")
        outcome = Text(check.outcome, _STYLES[check.outcome])
        table.add_row(fault, check.promised, Text(check.happened), outcome)
    console.print(table)
    outcomes = [check.outcome for check in report.checks]
    say(", ".join(f"{outcomes.count(kind)} {kind}" for kind in Outcome if kind in outcomes) + ".")
    if report.log:
        say(f"The server's log is in {report.log}")
