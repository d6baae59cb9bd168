"""`vllm serve --grpc`, whose replies have no field for a mark."""

import shutil

import pytest
from safetensors.torch import load_file, save_file

from scripts.harness.server import OUR_COMMAND, free_port, process_group

pytestmark = pytest.mark.engine


def test_damage_ends_the_request(tiny_llama, tmp_path):
    grpc = pytest.importorskip("grpc")
    messages = pytest.importorskip("smg_grpc_proto").vllm_engine_pb2
    from smg_grpc_proto.generated.vllm_engine_pb2_grpc import VllmEngineStub

    shutil.copytree(tiny_llama.path, tmp_path, dirs_exist_ok=True)
    weights = load_file(tmp_path / "model.safetensors")
    weights["lm_head.weight"][9] = float("nan")
    save_file(weights, tmp_path / "model.safetensors")
    request = messages.GenerateRequest(
        request_id="a",
        tokenized=messages.TokenizedInput(input_ids=tiny_llama.encode("hello")),
        sampling_params=messages.SamplingParams(max_tokens=3),
    )
    port, options = free_port(), [("grpc.max_reconnect_backoff_ms", 200)]
    with (
        process_group([*OUR_COMMAND, tmp_path, "--grpc", "--host=127.0.0.1", f"--port={port}"]),
        grpc.insecure_channel(f"127.0.0.1:{port}", options) as channel,
        pytest.raises(grpc.RpcError, match=r"invalid_logits: .*could not say so"),
    ):
        list(VllmEngineStub(channel).Generate(request, wait_for_ready=True, timeout=300))
