"""Turns the user's parsed `vllm serve` options into those of a private server."""

import argparse

from vllm_safe_sampler.check.results import DrillError, Launch

NUM_LOGPROBS = 20
_EXTENSION = f"{__package__}.extension.DrillExtension"

# Options whose names start like this get their defaults back.
# These decide who reaches the server, and how.
_OF_ACCESS = (
    *("host", "port", "uds", "grpc", "root_path", "api_key", "middleware"),
    *("ssl_", "enable_ssl_", "served_model_name"),
)
_LEFT_OUT = (
    # They would carry a NaN, or news of it, to servers in production.
    *("kv_transfer_", "kv_offloading_", "kv_events_", "ec_transfer_", "ec_events_"),
    *("model_share_", "mm_shm_cache_buffer_name", "otlp_", "collect_detailed_traces"),
    # The drill and the doctor extend the workers themselves.
    "worker_extension_cls",
    # With it, vLLM refuses greedy requests.
    "return_sampling_mask",
)
# These loaders share weights with other servers, which would get what the drill writes.
_SHARING_LOADERS = ("ipc_cache", "model_share", "modelexpress")
_OF_THE_LOADER = ("load_format", "model_loader_extra_config")
# With these, a server is one of several that are started by hand.
_OF_A_PART = (
    *("headless", "nnodes", "node_rank", "data_parallel_rank", "data_parallel_start_rank"),
    *("data_parallel_external_lb", "data_parallel_hybrid_lb", "data_parallel_multi_port"),
)


def make_private(args: argparse.Namespace, parser: argparse.ArgumentParser, socket: str) -> Launch:
    """Changes `args`, which `parser` has read from the command line and any `--config` file."""
    if not (model := args.model_tag or args.model):
        raise DrillError("name the MODEL to drill")
    if parts := _given(args, parser, _OF_A_PART) or _counts_on_other_commands(args):
        raise DrillError(
            f"with {_flag(parts[0])}, this server is one part of a deployment, and the drill must "
            "start all of it. Drill one node's share, or let Ray place the ranks."
        )
    left_out = leave_out(args, parser, also=_OF_ACCESS)
    args.uds, args.worker_extension_cls, args.max_logprobs = socket, _EXTENSION, NUM_LOGPROBS
    return Launch(model, args.data_parallel_size, not args.skip_tokenizer_init, left_out)


def leave_out(
    args: argparse.Namespace, parser: argparse.ArgumentParser, also: tuple[str, ...]
) -> list[str]:
    """Takes from `args` what an engine beside production must not have, and returns those flags."""
    shares_weights = str(args.load_format).lower() in _SHARING_LOADERS
    names = _given(args, parser, _LEFT_OUT + also + (_OF_THE_LOADER if shares_weights else ()))
    for name in names:
        setattr(args, name, parser.get_default(name))
    return sorted(map(_flag, names))


def _given(
    args: argparse.Namespace, parser: argparse.ArgumentParser, prefixes: tuple[str, ...]
) -> list[str]:
    names = (name for name in vars(args) if name.startswith(prefixes))
    return [name for name in names if getattr(args, name) != parser.get_default(name)]


def _counts_on_other_commands(args: argparse.Namespace) -> list[str]:
    if args.api_server_count == 0:
        return ["api_server_count"]
    all_local = args.data_parallel_size_local in (None, args.data_parallel_size)
    return [] if all_local or args.data_parallel_backend == "ray" else ["data_parallel_size_local"]


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"
