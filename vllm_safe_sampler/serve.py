"""`vllm serve`, with the safe sampler on every worker."""

import argparse
import os
import sys

from vllm_safe_sampler import settings


def main() -> None:
    parser = _parser()
    ours, vllm_args = parser.parse_known_args()
    if ours.policy is not None:
        os.environ[settings.POLICY] = ours.policy
    if ours.no_gpu:
        os.environ[settings.NO_GPU] = "1"
    try:
        settings.current()
    except ValueError as error:
        parser.error(str(error))
    if any(arg == "-h" or arg.startswith("--help") for arg in vllm_args):
        parser.print_help()

    # Only now: vLLM picks its platform as it is imported.
    from vllm.entrypoints.cli.main import main as vllm_main

    sys.argv[1:] = ["serve", *vllm_args]
    vllm_main()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m vllm_safe_sampler.serve",
        usage="%(prog)s MODEL [--safe-sampler-policy POLICY] [--no-gpu] [vllm serve options]",
        description=__doc__,
        add_help=False,
        allow_abbrev=False,
    )
    # vLLM takes underscores for hyphens in its own flags.
    parser.add_argument(
        "--safe-sampler-policy",
        "--safe_sampler_policy",
        dest="policy",
        help=f"repair (default), strict or off; overrides {settings.POLICY}",
    )
    parser.add_argument(
        "--no-gpu", "--no_gpu", action="store_true", help="run on the CPU, to try and test"
    )
    return parser


if __name__ == "__main__":
    main()
