"""`vllm serve`, with the safe sampler on every worker."""

import argparse
import atexit
import os
import sys
import tempfile
from pathlib import Path

from vllm_safe_sampler import settings

_OUR_KEYS = ("safe-sampler-policy", "safe_sampler_policy", "no-gpu", "no_gpu")


def main() -> None:
    parser = _parser()
    ours, vllm_args = parser.parse_known_args()
    if "--config" in vllm_args[:-1]:
        at = vllm_args.index("--config") + 1
        vllm_args[at] = _take_our_keys(vllm_args[at], ours)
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
        os.environ[settings.NO_GPU] = "1"  # vLLM builds its parser only if it has a device.

    # Only now: vLLM picks its platform as it is imported.
    from vllm.entrypoints.cli.main import main as vllm_main

    sys.argv[1:] = ["serve", *vllm_args]
    vllm_main()


def _take_our_keys(path: str, ours: argparse.Namespace) -> str:
    """Read our flags from a config file. Returns a file without them, since vLLM would object."""
    import yaml

    config = yaml.safe_load(Path(path).read_bytes()) or {}
    found = {key.replace("_", "-"): config.pop(key) for key in _OUR_KEYS if key in config}
    if not found:
        return path
    if ours.policy is None and (policy := found.get("safe-sampler-policy")) is not None:
        ours.policy = "off" if policy is False else str(policy)  # YAML reads `off` as false.
    ours.no_gpu |= found.get("no-gpu") is True
    with tempfile.NamedTemporaryFile("w", suffix=".yaml", delete=False) as rest:
        yaml.safe_dump(config, rest, sort_keys=False)
    atexit.register(os.unlink, rest.name)
    return rest.name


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
