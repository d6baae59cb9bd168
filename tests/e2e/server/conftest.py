"""One plain `vllm serve`, which the entry point protects, for all of this folder's tests."""

import time

import pytest

from scripts.harness.server import SPAWN, VLLM_COMMAND, WITH_FAULTS, serve, wait_until
from tests.support.releases import is_since
from tests.support.spans import span_collector

ERRORS = "safe_sampler_errors_total"


@pytest.fixture(scope="package")
def running(tiny_llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    adapters = {name: tiny_llama.save_lora(folder / name, name) for name in ("0", "nan")}
    config = folder / "config.yaml"
    config.write_text("max-num-batched-tokens: 32\nenable-lora: true\n")
    args = [
        *WITH_FAULTS,
        *("--config", str(config)),
        "--async-scheduling",
        '--weight-transfer-config={"backend": "in_place"}',
        *(["--logits-processors=set_logits:SetLogits"] if is_since("0.31") else []),
        *(["--enable-scale-out"] if is_since("0.30") else []),
        "--middleware=socket_route.SocketRoute",
        *("--lora-modules", *(f"lora-{name}={path}" for name, path in adapters.items())),
    ]
    env = {
        **SPAWN,
        "VLLM_ENABLE_RESPONSES_API_STORE": "1",
        "VLLM_COMPUTE_NANS_IN_LOGITS": "1",
        "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": "http/protobuf",
        "OTEL_BSP_SCHEDULE_DELAY": "200",
    }
    with span_collector() as (url, traced_ids):
        args.append(f"--otlp-traces-endpoint={url}")
        with serve(tiny_llama.path, *args, command=VLLM_COMMAND, env=env) as server:
            server.traced_ids = traced_ids
            server.first_metrics = server.http.get("/metrics").text
            yield server


@pytest.fixture
def server(running):
    wait_until(lambda: running.http.post("/reset_prefix_cache").is_success)
    start, errors = len(running.log), running.metric(ERRORS, error="invalid_logits")
    yield running
    print(running.log[start:])  # Shown if the test fails.
    if running.metric(ERRORS, error="invalid_logits") > errors:
        running.canary_ends = time.monotonic() + 1.3
