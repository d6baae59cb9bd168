"""One plain `vllm serve`, which the entry point protects, for all of this folder's tests."""

import contextlib
import time

import pytest

from scripts.harness.engine_options import UNDER_GPU_CHECK
from scripts.harness.server import SPAWN, VLLM_COMMAND, WITH_FAULTS, serve, wait_until
from tests.support.releases import is_since

ERRORS = "safe_sampler_errors_total"


@pytest.fixture(scope="package")
def running(tiny_llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    config = folder / "config.yaml"
    config.write_text("max-num-batched-tokens: 32\n")
    args = [
        *WITH_FAULTS,
        *("--config", str(config)),
        "--async-scheduling",
        '--weight-transfer-config={"backend": "in_place"}',
        *(["--logits-processors=set_logits:SetLogits"] if is_since("0.31") else []),
        *(["--enable-scale-out"] if is_since("0.30") else []),
        "--middleware=socket_route.SocketRoute",
    ]
    env = {
        **SPAWN,
        "VLLM_ENABLE_RESPONSES_API_STORE": "1",
        "VLLM_COMPUTE_NANS_IN_LOGITS": "1",
        "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": "http/protobuf",
        "OTEL_BSP_SCHEDULE_DELAY": "200",
    }
    with contextlib.ExitStack() as stack:
        traced_ids = []
        # A GPU's LoRA kernels refuse float32, and its machine need not have OpenTelemetry.
        if not UNDER_GPU_CHECK:
            from tests.support.spans import span_collector

            url, traced_ids = stack.enter_context(span_collector())
            adapters = [f"lora-{it}={tiny_llama.save_lora(folder / it, it)}" for it in ("0", "nan")]
            args += [f"--otlp-traces-endpoint={url}", "--enable-lora", "--lora-modules", *adapters]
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
