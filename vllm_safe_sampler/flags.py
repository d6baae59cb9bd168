"""Our flags, which the server and the doctor take besides vLLM's own."""

import argparse
import atexit
import os
import tempfile
from pathlib import Path

import yaml

from vllm_safe_sampler import settings

_VARIABLES = {
    "safe_sampler_policy": settings.POLICY,
    "safe_sampler_audit": settings.AUDIT,
    "no_gpu": settings.NO_GPU,
    "safe_float16": settings.FLOAT16,
}


def add_to(parser: argparse.ArgumentParser) -> None:
    # vLLM takes underscores for hyphens in its own flags.
    parser.add_argument(
        "--safe-sampler-policy",
        "--safe_sampler_policy",
        metavar="POLICY",
        help=f"repair (default), strict, observe or off; overrides {settings.POLICY}",
    )
    parser.add_argument(
        "--safe-sampler-audit",
        "--safe_sampler_audit",
        metavar="FRACTION",
        help=f"replay this share of requests, to catch wrong output; overrides {settings.AUDIT}",
    )
    parser.add_argument(
        "--no-gpu",
        "--no_gpu",
        action="store_const",
        const="1",
        help="run on the CPU, to try and test",
    )
    parser.add_argument(
        "--safe-float16",
        "--safe_float16",
        action="store_const",
        const="1",
        help="scale activations so that float16 overflows 64 times later",
    )
    parser.add_argument("--config", help=argparse.SUPPRESS)


def apply(ours: argparse.Namespace, vllm_args: list[str]) -> list[str]:
    """Put our flags into the environment, and return vLLM's. A ValueError names a bad one."""
    if ours.config is not None:
        vllm_args = [*vllm_args, "--config", _apply_config(ours.config)]
    for name, variable in _VARIABLES.items():
        if (value := getattr(ours, name)) is not None:
            os.environ[variable] = value
    settings.current()
    return vllm_args


def _apply_config(path: str) -> str:
    """Apply our keys, and return a file without them, since vLLM would object to them."""
    try:
        config = dict(yaml.safe_load(Path(path).read_bytes()) or {})
    except (OSError, TypeError, ValueError, yaml.YAMLError) as error:
        raise ValueError(f"cannot read {path}: {error}") from error
    num_keys = len(config)
    for key in list(config):
        if variable := _VARIABLES.get(str(key).lower().replace("-", "_")):
            value = config.pop(key)
            os.environ[variable] = "off" if value is False else str(value)  # As YAML reads `off`.
    if len(config) == num_keys:
        return path
    with tempfile.NamedTemporaryFile("w", suffix=".yaml", delete=False) as rest:
        yaml.safe_dump(config, rest, sort_keys=False)
    atexit.register(Path(rest.name).unlink, missing_ok=True)
    return rest.name
