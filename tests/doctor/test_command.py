"""Exit code 2: everything that keeps the doctor from running has a plain message."""

import importlib.metadata
import importlib.util
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.models import checkpoints
from tests.support.releases import is_since
from vllm_safe_sampler.attach import inspection
from vllm_safe_sampler.attach.table import TESTED_RELEASES
from vllm_safe_sampler.doctor.__main__ import _read_body


def reason(result):
    code, _, stderr = result
    assert code == 2
    return stderr.partition("The doctor could not run: ")[2]


@pytest.fixture
def refusal(run_command):
    return lambda *args: reason(run_command(*args))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        (b"", "is not valid JSON"),
        (b'{"prompt": "a",}', "line 1 column 16"),
        (b'{"prompt": "caf\xe9"}', "utf-8"),
        (b'["prompt"]', '"prompt", "messages" or "input"'),
        (b'{"text": "a"}', '"prompt", "messages" or "input"'),
    ],
)
def test_a_bad_request_file(refusal, tmp_path, content, message):
    if content is not None:
        (tmp_path / "body.json").write_bytes(content)
    assert message in refusal("model", "--request", tmp_path / "body.json")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_request_files_as_windows_saves_them(tmp_path, encoding):
    (tmp_path / "body.json").write_text('{\r\n"prompt": "café"\r\n}\r\n', encoding)
    assert _read_body(str(tmp_path / "body.json")) == {"prompt": "café"}


def test_a_wrong_policy(refusal):
    assert "one of repair, strict, observe, off" in refusal("model", "--safe-sampler-policy=fix")


def test_the_servers_config_file(refusal, tmp_path):
    assert "No such file" in refusal("model", "--config", tmp_path / "serve.yaml")
    (tmp_path / "serve.yaml").write_text("safe-sampler-policy: fix\n")
    assert "one of repair, strict, observe, off" in refusal(
        "model", "--config", tmp_path / "serve.yaml"
    )


def test_a_vllm_that_has_lost_a_name(refusal, tmp_path, monkeypatch):
    installed, copy = Path(importlib.util.find_spec("vllm").origin).parent, tmp_path / "vllm"
    shutil.copytree(installed / "renderers", copy / "renderers")
    for entry in installed.iterdir():
        if entry.name != "renderers":
            (copy / entry.name).symlink_to(entry)
    source = copy / "renderers" / "online_renderer.py"
    source.write_text(source.read_text().replace("def render_chat(", "def render_messages("))
    spec = importlib.util.spec_from_file_location("vllm", copy / "__init__.py")
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: spec)
    monkeypatch.setattr(inspection, "inspect_vllm", inspection.inspect_vllm.__wrapped__)
    assert refusal("model") == (
        f"vLLM {importlib.metadata.version('vllm')} has no "
        "vllm.renderers.online_renderer.OnlineRenderer.render_chat(request). "
        f"The tested releases are {TESTED_RELEASES}.\n"
    )


def test_help_needs_neither_torch_nor_vllm():
    command = [sys.executable, "-X", "importtime", "-m", "vllm_safe_sampler.doctor", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--against" in result.stdout
    assert not {"torch", "vllm"} & set(result.stderr.split())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--dtype=float17"], "invalid choice: 'float17'"),
        (["--tensor-paralel-size=2"], "unrecognized arguments: --tensor-paralel-size"),
        (["--against", "./bfloat17"], "--against takes float16, bfloat16, float32 or a checkpoint"),
        (["--against", "other"], "other has 4,096 tokens and model has 2,048"),
        (["--request", "body.json"], "the request is not valid: max_tokens: "),
        (["--prompt", ""], "the request is not valid"),
    ],
)
def test_what_is_refused_before_loading(run_in_process, tmp_path, monkeypatch, args, message):
    monkeypatch.chdir(tmp_path)
    checkpoints.internlm(tmp_path / "model")
    checkpoints.internlm(tmp_path / "other", vocab_size=4096)
    (tmp_path / "body.json").write_text(json.dumps({"prompt": "a", "max_tokens": "many"}))
    assert message in reason(run_in_process("model", *args))


@pytest.mark.slow
@pytest.mark.skipif(is_since("0.34"), reason="vLLM has a V1 model runner up to 0.33")
def test_the_v1_runner_is_refused_under_policy_off_too(run_in_process, tiny_llama, monkeypatch):
    monkeypatch.setenv("VLLM_USE_V2_MODEL_RUNNER", "0")
    message = reason(run_in_process(tiny_llama.path, "--safe-sampler-policy=off"))
    assert message.startswith("this vLLM picks its V1 model runner because of VLLM_USE_V2")


@pytest.mark.slow
def test_an_error_from_vllm_comes_without_a_traceback(refusal, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    config = checkpoints.MPT_7B | {"norm_type": "rmsnorm"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    message, where = refusal(tmp_path).splitlines()
    assert message.startswith('MPT with norm_type="rmsnorm" is not supported')
    (log,) = tmp_path.glob("doctor-*.log")
    assert where.endswith(str(log))
    assert "Traceback" in log.read_text()
