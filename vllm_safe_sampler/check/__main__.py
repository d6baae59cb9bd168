"""With no model, checks that the installed vLLM has all that this package needs. With one, plants
faults in a private server and prints what happened beside what is promised."""

import argparse
import dataclasses
import importlib.util
import json
import signal
import sys
from typing import Any

from rich.console import Console

from vllm_safe_sampler import flags
from vllm_safe_sampler.attach.inspection import inspect_vllm
from vllm_safe_sampler.check import display
from vllm_safe_sampler.check.results import BROKEN, COULD_NOT_RUN, HOLDS, DrillError

INTERRUPTED = 130
_WIDTH_IN_A_LOG = 160


def main(argv: list[str] | None = None) -> int:
    ours, vllm_args = _parser().parse_known_args(argv)
    try:
        try:
            vllm_args = flags.apply(ours, vllm_args)
        except ValueError as error:
            raise DrillError(str(error)) from error
        if importlib.util.find_spec("vllm") is None:
            raise DrillError(f"vLLM is not installed for {sys.executable}")
        return _drill(vllm_args, ours.json) if vllm_args else _check_table(ours.json)
    except DrillError as error:
        print(f"The check could not run: {error}", file=sys.stderr)
        return _print_json(COULD_NOT_RUN, {"error": str(error)}) if ours.json else COULD_NOT_RUN
    except KeyboardInterrupt:
        return INTERRUPTED


def _check_table(as_json: bool) -> int:
    inspection = inspect_vllm()
    exit_code = BROKEN if inspection.missing or inspection.missing_for_options else HOLDS
    if as_json:
        return _print_json(exit_code, dataclasses.asdict(inspection))
    print(display.describe_inspection(inspection))
    return exit_code


def _drill(vllm_args: list[str], as_json: bool) -> int:
    # Not at the top: httpx and psutil come with vLLM, which may be missing.
    from vllm_safe_sampler.check import drill

    report = drill.run_drill(vllm_args, lambda stage: print(stage, file=sys.stderr))
    if as_json:
        return _print_json(report.exit_code, dataclasses.asdict(report))
    display.show(Console(width=None if sys.stdout.isatty() else _WIDTH_IN_A_LOG), report)
    return report.exit_code


def _print_json(exit_code: int, fields: dict[str, Any]) -> int:
    print(json.dumps({"exit_code": exit_code, **fields}, indent=2))
    return exit_code


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m vllm_safe_sampler.check",
        usage="%(prog)s [MODEL [vllm serve options]] [--json] [--no-gpu]",
        description=__doc__,
        epilog="Other arguments are those of `vllm serve`: give the ones that your server has. "
        "Exits with 0 if all holds, 1 if not, and 2 if it could not run.",
        allow_abbrev=False,
    )
    flags.add_to(parser)
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    return parser


if __name__ == "__main__":
    # A model writes any character, whatever the terminal's encoding.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    for stop in signal.SIGTERM, signal.SIGHUP:
        if signal.getsignal(stop) == signal.SIG_DFL:  # nohup ignores SIGHUP.
            signal.signal(stop, signal.default_int_handler)
    sys.exit(main())
