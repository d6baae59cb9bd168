"""`vllm serve`, with the safe sampler on every worker."""

import argparse
import os
import sys

from vllm_safe_sampler import flags, settings


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m vllm_safe_sampler.serve",
        usage="%(prog)s MODEL [--safe-sampler-policy POLICY] [--safe-sampler-audit FRACTION] "
        "[--safe-float16] [--no-gpu] [vllm serve options]",
        description=__doc__,
        add_help=False,
        allow_abbrev=False,
    )
    flags.add_to(parser)
    try:
        vllm_args = flags.apply(*parser.parse_known_args())
    except ValueError as error:
        parser.error(str(error))
    if any(arg == "-h" or arg.startswith("--help") for arg in vllm_args):
        parser.print_help()
        os.environ[settings.NO_GPU] = "1"  # vLLM builds its parser only if it has a device.

    # Only now: vLLM picks its platform as it is imported.
    from vllm.entrypoints.cli.main import main as vllm_main

    sys.argv[1:] = ["serve", *vllm_args]
    vllm_main()


if __name__ == "__main__":
    main()
