"""The body of scripts/demo: the fire drill on a stock server and on a protected one."""

import os
import sys
from pathlib import Path

import torch
from rich.console import Console
from rich.table import Table
from rich.text import Text

from vllm_safe_sampler import settings
from vllm_safe_sampler.check.drill import run_drill
from vllm_safe_sampler.check.faults import QUESTION
from vllm_safe_sampler.check.results import DrillError, Report


def drill_under(policy: settings.Policy, model: str) -> Report:
    os.environ[settings.POLICY] = policy
    return run_drill([model, "--enforce-eager", "--max-model-len=512"], print)


def main(model: str) -> int:
    if not torch.cuda.is_available():
        os.environ[settings.NO_GPU] = "1"
    stock = drill_under(settings.Policy.OFF, model)
    if stock.log:  # Stock's failures are the point here.
        Path(stock.log).unlink()
    ours = drill_under(settings.Policy.REPAIR, model)

    table = Table("Fault", f"Stock vLLM {stock.vllm}", "With the safe sampler", show_lines=True)
    table.title = f"{model} completes {QUESTION!r}"
    for column in table.columns:
        column.overflow = "fold"
    for before, after in zip(stock.checks, ours.checks, strict=True):
        table.add_row(before.fault, Text(before.happened), Text(after.happened))
    Console().print(table)
    if ours.log:
        print(f"Not every promise held. The server's log is in {ours.log}")
    return ours.exit_code


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1]))
    except DrillError as error:
        sys.exit(f"The demo could not run: {error}")
