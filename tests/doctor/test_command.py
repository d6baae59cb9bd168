"""Exit code 2: everything that keeps the doctor from running has a plain message."""

import json
import os
import subprocess
import sys
from unittest import mock

import pytest

from tests.models import checkpoints
from vllm_safe_sampler.doctor import isolation
from vllm_safe_sampler.doctor.__main__ import _read_body, main


@pytest.fixture
def refusal(capsys):
    def run(*args):
        with mock.patch.dict(os.environ):
            assert main(list(map(str, args))) == 2
        return capsys.readouterr().err.partition("The doctor could not run: ")[2]

    return run


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        (b"", "is not valid JSON"),
        (b'{"prompt": "a",}', "line 1 column 16"),
        (b'{"prompt": "caf\xe9"}', "utf-8"),
        (b'["prompt"]', '"prompt" or "messages"'),
        (b'{"input": "a"}', '"prompt" or "messages"'),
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
    assert "one of repair, strict, off" in refusal("model", "--safe-sampler-policy=fix")


def test_the_servers_config_file(refusal, tmp_path):
    assert "No such file" in refusal("model", "--config", tmp_path / "serve.yaml")
    (tmp_path / "serve.yaml").write_text("safe-sampler-policy: fix\n")
    assert "one of repair, strict, off" in refusal("model", "--config", tmp_path / "serve.yaml")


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
        (["--runner=pooling"], "not a model that generates text"),
    ],
)
def test_what_is_refused_before_loading(refusal, tmp_path, monkeypatch, args, message):
    from vllm_safe_sampler.doctor import examination

    monkeypatch.setattr(isolation, "examine", examination.examine)
    monkeypatch.chdir(tmp_path)
    checkpoints.internlm(tmp_path / "model")
    checkpoints.internlm(tmp_path / "other", vocab_size=4096)
    (tmp_path / "body.json").write_text(json.dumps({"prompt": "a", "max_tokens": "many"}))
    assert message in refusal("model", *args)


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
