"""A real vLLM server in a process of its own, and ways to talk to it."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import openai
from prometheus_client.parser import text_string_to_metric_families

from scripts.harness.engine_options import FOR_TESTS, UNDER_GPU_CHECK

ON_WORKERS = str(Path(__file__).parent / "on_workers")
NO_GPU = () if UNDER_GPU_CHECK else ("--no-gpu",)
OUR_COMMAND = (sys.executable, "-m", "vllm_safe_sampler.serve", *NO_GPU)
VLLM_COMMAND = (sys.executable, "-m", "vllm.entrypoints.cli.main", "serve")
# As `vllm serve` does by default. A child then has to arm the package by itself.
SPAWN = {"VLLM_WORKER_MULTIPROC_METHOD": "spawn"}
FAULTS = "faults_under_graphs.Faults" if UNDER_GPU_CHECK else "planted_faults.Faults"
WITH_FAULTS = ("--worker-extension-cls", FAULTS)


def python_path():
    """For a process that may become a worker."""
    return os.pathsep.join(filter(None, [ON_WORKERS, os.environ.get("PYTHONPATH")]))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.1)


@contextlib.contextmanager
def process_group(command, **options):
    """Starts a command, and in the end stops it and all that it has started."""
    process = subprocess.Popen(command, start_new_session=True, **options)
    try:
        yield process
    finally:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(8)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@contextlib.contextmanager
def serve(model, *args, command=OUR_COMMAND, env=None):
    port = free_port()
    env = {
        **os.environ,
        "PYTHONPATH": python_path(),
        "VLLM_SERVER_DEV_MODE": "1",
        "OMP_NUM_THREADS": "1",
        "VLLM_WORKER_MULTIPROC_METHOD": "fork",  # Saves each child the import of vLLM.
        **(env or {}),
    }
    command = [*command, model, "--served-model-name=tiny", "--host=127.0.0.1", f"--port={port}"]
    command += FOR_TESTS
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log")
        with (
            log.open("w") as sink,
            process_group([*command, *args], env=env, cwd=folder, stdout=sink, stderr=sink) as it,
        ):
            server = Server(f"http://127.0.0.1:{port}", log)
            try:
                wait_until(lambda: it.poll() is not None or server.is_alive(), 400)
                assert it.poll() is None, "the server did not start"
                yield server
            except BaseException:
                print(server.log[-20_000:])
                raise


class Server:
    def __init__(self, url, log_path):
        self.url, self._log_path = url, log_path
        self.canary_ends = 0
        self.http = httpx.Client(base_url=url, timeout=120, trust_env=False)
        self.openai = openai.OpenAI(
            base_url=f"{url}/v1", api_key="none", max_retries=0, timeout=120
        )

    @property
    def log(self):
        return self._log_path.read_text(errors="replace")

    def is_alive(self):
        with contextlib.suppress(httpx.TransportError):
            return self.http.get("/health").status_code == 200
        return False

    def complete(self, prompt, max_tokens=6, *, stream=False, model="tiny", **params):
        """A greedy completion unless `params` say otherwise: the first choice, or all chunks."""
        reply = self.openai.completions.create(
            model=model,
            prompt=prompt,
            max_tokens=max_tokens,
            stream=stream,
            extra_body={"temperature": 0, "return_token_ids": True, **params},
        )
        return reply if stream else reply.choices[0]

    def rpc(self, method, *args, **kwargs):
        body = {"method": method, "args": args, "kwargs": kwargs}
        return self.http.post("/collective_rpc", json=body).raise_for_status().json()["results"]

    @contextlib.contextmanager
    def fault(self, kind, **options):
        """Yields a list, which afterwards holds the requests that one-off faults have hit."""
        struck = []
        # An earlier failure's canary would run into a fault that is meant for the next request.
        time.sleep(max(0, self.canary_ends - time.monotonic()))
        self.rpc("plant", json.dumps({"kind": kind, **options}))
        try:
            yield struck
        finally:
            struck += [request for rank in self.rpc("cure") for request in rank]

    def samples(self, name):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        return [sample for family in families for sample in family.samples if sample.name == name]

    @contextlib.contextmanager
    def metric_grows(self, amount, name, **labels):
        expected = self.metric(name, **labels) + amount
        yield
        assert self.metric(name, **labels) == expected, f"{name} {labels}"

    def metric(self, name, **labels):
        samples = self.samples(name)
        values = [sample.value for sample in samples if labels.items() <= sample.labels.items()]
        assert values, f"no metric {name} {labels}"
        return sum(values)
