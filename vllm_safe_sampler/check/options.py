"""Turns the user's parsed `vllm serve` options into those of a private server."""

import argparse

from vllm_safe_sampler.check.results import DrillError, Launch

NUM_LOGPROBS = 20
_EXTENSION = f"{__package__}.extension.DrillExtension"

# Options whose names start like this get their defaults back.
_LEFT_OUT = (
    # They decide who reaches the server, and how.
    *("host", "port", "uds", "grpc", "root_path", "api_key", "middleware"),
    *("ssl_", "enable_ssl_", "served_model_name", "worker_extension_cls"),
    # They would carry the drill's NaN, or news of it, to servers in production.
    *("kv_transfer_", "kv_offloading_", "kv_events_", "ec_transfer_", "ec_events_"),
    *("model_share_", "mm_shm_cache_buffer_name", "otlp_", "collect_detailed_traces"),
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

    def given(prefixes: tuple[str, ...]) -> list[str]:
        names = (name for name in vars(args) if name.startswith(prefixes))
        return [name for name in names if getattr(args, name) != parser.get_default(name)]

    if not (model := args.model_tag or args.model):
        raise DrillError("name the MODEL to drill")
    if parts := given(_OF_A_PART) or _counts_on_other_commands(args):
        raise DrillError(
            f"with {_flag(parts[0])}, this server is one part of a deployment, and the drill must "
            "start all of it. Drill one node's share, or let Ray place the ranks."
        )
    shares_weights = str(args.load_format).lower() in _SHARING_LOADERS
    left_out = given(_LEFT_OUT + _OF_THE_LOADER if shares_weights else _LEFT_OUT)
    for name in left_out:
        setattr(args, name, parser.get_default(name))
    args.uds, args.worker_extension_cls, args.max_logprobs = socket, _EXTENSION, NUM_LOGPROBS
    flags = sorted(map(_flag, left_out))
    return Launch(model, args.data_parallel_size, not args.skip_tokenizer_init, flags)


def _counts_on_other_commands(args: argparse.Namespace) -> list[str]:
    if args.api_server_count == 0:
        return ["api_server_count"]
    all_local = args.data_parallel_size_local in (None, args.data_parallel_size)
    return [] if all_local or args.data_parallel_backend == "ray" else ["data_parallel_size_local"]


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"
