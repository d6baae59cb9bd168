"""The drill as a user runs it, on real servers."""

import contextlib
import json
import os
import signal
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest
import yaml
from transformers import AutoModelForCausalLM

from scripts.harness.server import free_port, wait_until
from scripts.harness.tiny import save_tokenizer
from vllm_safe_sampler.check.faults import FAULTS

pytestmark = pytest.mark.engine


@pytest.fixture
def scratch():
    """The drill's temporary folder. Not under pytest's, since a socket's path must be short."""
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


@contextlib.contextmanager
def drill(scratch, *args, **env):
    command = [sys.executable, "-m", "vllm_safe_sampler.check", "--no-gpu", *map(str, args)]
    env = {**os.environ, "TMPDIR": str(scratch), **env}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=env, text=True, **pipes) as process:
        try:
            yield process
        finally:
            process.terminate()


def wait_for_first_fault(process):
    lines = []
    while not (line := process.stderr.readline()).startswith("Planting"):
        assert line, "".join(lines)
        lines.append(line)
    return psutil.Process(process.pid).children(recursive=True)


def assert_all_stop(processes):
    def runs(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    assert processes
    wait_until(lambda: not any(map(runs, processes)))


def save_tied(tiny_llama, path):
    model = AutoModelForCausalLM.from_pretrained(tiny_llama.path).requires_grad_(False)
    model.get_input_embeddings().weight.nan_to_num_()
    model.config.tie_word_embeddings = True
    model.lm_head.weight = model.get_input_embeddings().weight
    model.save_pretrained(path)
    save_tokenizer(path)


def test_all_holds_in_private_on_two_ranks_with_tied_float16_weights(tiny_llama, tmp_path, scratch):
    model, config, port = tmp_path / "model", tmp_path / "serve.yaml", free_port()
    save_tied(tiny_llama, model)
    checkpoint = {file: file.read_bytes() for file in model.iterdir()}
    of_production = {
        "api-key": "secret",
        "host": "127.0.0.1",
        "port": port,
        "served-model-name": "production",
        "ssl-certfile": str(tmp_path / "absent.pem"),
        "worker-extension-cls": "absent.Extension",
    }
    options = {"model": str(model), "tensor-parallel-size": 2, "dtype": "float16"}
    options["safe-sampler-audit"] = "1%"
    config.write_text(yaml.safe_dump({**options, **of_production}))

    with drill(scratch, "--config", config, "--json", VLLM_API_KEY="secret") as process:
        started = wait_for_first_fault(process)
        (socket,) = scratch.glob("drill-*/socket")
        assert stat.S_IMODE(socket.parent.stat().st_mode) == 0o700
        ports = {found.laddr.port for child in started for found in child.net_connections("tcp")}
        assert not ports & {port, 8000}
        report = json.loads(process.communicate()[0])

    assert [check["outcome"] for check in report["checks"]] == ["held"] * (len(FAULTS) + 1), report
    assert "Its audit: mismatch" in report["checks"][0]["happened"]
    assert process.returncode == report["exit_code"] == 0
    assert (report["ranks_per_engine"], report["dtype"]) == (2, "float16")
    assert report["left_out"] == [f"--{name}" for name in of_production]
    assert "try --dtype" in report["checks"][2]["happened"]
    assert_all_stop(started)
    assert not list(scratch.glob("drill-*"))
    assert checkpoint == {file: file.read_bytes() for file in model.iterdir()}


def test_stock_breaks_every_promise_and_dies_of_the_last_fault(tiny_llama, scratch):
    flags = "--safe-sampler-policy=off", "--safe-sampler-audit=1", "--json"
    with drill(scratch, tiny_llama.path, *flags) as process:
        report = json.loads(process.communicate()[0])

    assert process.returncode == 1, report
    assert [check["outcome"] for check in report["checks"]] == ["broken"] * (len(FAULTS) + 1), (
        report
    )
    happened = {check["name"]: check["happened"] for check in report["checks"]}
    garbage = "HTTP 200 '</s></s></s></s></s></s>'"  # Token 0 is the maximum of a row of NaN.
    assert happened["one_off_nan"].count(garbage) == 2  # The second from the prefix cache.
    for name in "overflow", "all_tokens_banned", "every_answer_nan":
        assert happened[name].startswith(garbage)
    assert "Its audit: none" in happened["wrong_kv"]
    assert "in place of" in happened["wrong_kv"]  # From the prefix cache.
    assert happened["few_nan_weights"].startswith("HTTP 200")
    assert "/health is 200" in happened["every_answer_nan"]
    assert happened["too_many_allowed_ids"].endswith("The engine is dead.")
    assert "allowed token" in Path(report["log"]).read_text()


def test_ctrl_c_stops_a_server_that_is_starting(tiny_llama, scratch):
    with drill(scratch, tiny_llama.path) as process:
        wait_until(psutil.Process(process.pid).children)
        started = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == 130
    assert_all_stop(started)
    assert not list(scratch.glob("drill-*"))


def test_server_stops_by_itself_if_the_drill_is_killed(tiny_llama, scratch):
    with drill(scratch, tiny_llama.path) as process:
        wait_until(psutil.Process(process.pid).children)
        started = psutil.Process(process.pid).children(recursive=True)
        process.kill()
    assert_all_stop(started)


def test_server_that_cannot_start_gives_2_and_the_cause(tiny_llama, scratch):
    with drill(scratch, tiny_llama.path, "--tensor-paralel-size=2", "--json") as process:
        stdout, stderr = process.communicate()
    assert process.returncode == 2
    assert "unrecognized arguments: --tensor-paralel-size=2" in stderr
    assert json.loads(stdout)["error"] in stderr
