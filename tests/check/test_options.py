"""The user's options, read by vLLM's own parser, become those of a private server."""

import json

import pytest
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.utils.argparse_utils import FlexibleArgumentParser

from vllm_safe_sampler.check.options import make_private
from vllm_safe_sampler.check.results import DrillError


@pytest.fixture(scope="module")
def private():
    command = FlexibleArgumentParser()
    parser = ServeSubcommand().subparser_init(command.add_subparsers())
    parser.set_defaults(model=None)

    def parse(*options):
        args = command.parse_args(["serve", *options])
        return args, make_private(args, parser, "private.sock")

    return parse


def test_options_of_the_engine_stay(private):
    args, launch = private("model", "-tp", "2", "-dp", "3", "--load-format=dummy")
    assert (args.tensor_parallel_size, args.load_format) == (2, "dummy")
    assert (launch.model, launch.num_engines, launch.left_out) == ("model", 3, [])


def test_no_spelling_of_an_option_opens_the_server(private):
    args, launch = private("model", "--ud=public.sock", "--api_key", "a", "b", "--grpc")
    assert (args.uds, args.api_key, args.grpc) == ("private.sock", None, False)
    assert launch.left_out == ["--api-key", "--grpc", "--uds"]


def test_nothing_is_shared_with_other_servers(private):
    connector = json.dumps({"kv_connector": "LMCacheConnectorV1", "kv_role": "kv_both"})
    args, launch = private("model", "--kv-transfer-config", connector, "--load-format=ipc_cache")
    assert (args.kv_transfer_config, args.load_format) == (None, "auto")
    assert launch.left_out == ["--kv-transfer-config", "--load-format"]


@pytest.mark.parametrize(
    "option",
    [
        "--headless",
        "--nnodes=2",
        "--data-parallel-rank=0",
        "--data-parallel-size-local=1",
        "--api-server-count=0",
    ],
)
def test_one_part_of_a_deployment_is_refused(private, option):
    with pytest.raises(DrillError, match=f"with {option.split('=')[0]}, "):
        private("model", "-dp", "2", option)


def test_ray_may_place_engines_on_other_nodes(private):
    _, launch = private("model", "-dp", "4", "-dpl", "1", "--data-parallel-backend=ray")
    assert launch.num_engines == 4


def test_options_without_a_model_are_refused(private):
    with pytest.raises(DrillError, match="name the MODEL"):
        private("--enforce-eager")
