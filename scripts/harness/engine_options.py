"""Options for vLLM that a user passes through our scripts, spelled as for `vllm serve`."""

import argparse
import os
import shlex

# scripts/gpu-check sets this for its tests. The harness then starts their engines on the GPU.
VARIABLE = "GPU_CHECK_ENGINE_OPTIONS"
UNDER_GPU_CHECK = VARIABLE in os.environ
FOR_TESTS = shlex.split(os.environ.get(VARIABLE, ""))

# vLLM and its libraries otherwise download files, send statistics and look for a routable address.
OFFLINE = {
    "HF_HUB_OFFLINE": "1",
    "FLASHINFER_NO_DOWNLOAD": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}


def split_off(arguments):
    """A script's own arguments, and those after `--`, which are vLLM's."""
    end = arguments.index("--") if "--" in arguments else len(arguments)
    return arguments[:end], arguments[end + 1 :]


def as_keywords(options):
    """The same options for `LLM(...)`."""
    if not options:
        return {}
    from vllm.engine.arg_utils import EngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = EngineArgs.add_cli_args(FlexibleArgumentParser(prog="vLLM"))
    for action in parser._actions:
        action.default = argparse.SUPPRESS  # `LLM` has defaults of its own.
    return vars(parser.parse_args(list(options)))
