"""The package as users get it: built, installed elsewhere, and run from outside the checkout."""

import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import openai
import pytest

from scripts.harness.server import SPAWN, serve
from scripts.harness.tiny import POISON
from tests.support.ray_cluster import environment_without_us
from tests.support.releases import is_since

pytestmark = pytest.mark.engine

ROOT = Path(__file__).parents[2]
UV = (sys.executable, "-m", "uv", "--offline", "--quiet")


def install(folder, source):
    python = environment_without_us(folder, keep="wrapt")
    wheels = folder / "wheels"
    if not source.startswith("git+"):
        build = ["build", "--wheel", "--no-build-isolation", "--python", python, "-o", wheels]
        subprocess.run([*UV, *build, source], check=True)
        source = next(wheels.glob("*.whl"))
        assert all(it.startswith("vllm_safe_sampler") for it in zipfile.ZipFile(source).namelist())
    options = ["--no-deps", "--no-build-isolation", "--python", python]
    subprocess.run([*UV, "pip", "install", *options, source], check=True)
    return python


def test_a_wheel_serves_with_its_settings_in_a_config_file(tiny_llama, tmp_path):
    python = install(tmp_path / "env", str(ROOT))
    config = tmp_path / "config.yaml"
    config.write_bytes(b"no-gpu: true\r\nsafe_sampler_policy: Strict\r\nmax-model-len: 99\r\n")
    command = (python, "-m", "vllm_safe_sampler.serve")
    env = {**SPAWN, "SAFE_SAMPLER_NO_GPU": "", "TRITON_INTERPRET": "0"}
    with serve(tiny_llama.path, "--config", config, command=command, env=env) as server:
        assert "active on 1/1 workers, policy strict" in server.log
        assert server.openai.models.list().data[0].max_model_len == 99
        assert server.complete("hello").token_ids == tiny_llama.greedy("hello", 6)
        with pytest.raises(openai.InternalServerError, match="invalid_logits"):
            server.complete(POISON)


SCRIPT = """
import json, sys

if __name__ == "__main__":  # So that no child imports the package by running this file again.
    import vllm_safe_sampler
    import vllm

    llm = vllm.LLM(sys.argv[1], tensor_parallel_size=2, enable_batch_sharded_sampling=True,
        speculative_config={**json.loads(sys.argv[2]), "num_speculative_tokens": 2})
    outputs = llm.generate(sys.argv[3:], vllm.SamplingParams(temperature=0, max_tokens=12))
    with open("results.json", "w") as file:
        json.dump([it.outputs[0].stop_reason or it.outputs[0].token_ids for it in outputs], file)
"""


def test_a_git_install_protects_child_processes_when_plugins_are_off(tiny_llama, drafter, tmp_path):
    python = install(tmp_path / "env", f"git+{ROOT.as_uri()}")
    # Older releases choose their platform as they are imported, too early for `--no-gpu`.
    vllm_first = "import vllm" if is_since("0.32") else ""
    (tmp_path / "script.py").write_text(vllm_first + SCRIPT)
    drafts = {"method": "ngram", "prompt_lookup_min": 1} if is_since("0.34") else drafter
    run = subprocess.run(
        [
            python,
            "script.py",
            tiny_llama.path,
            json.dumps(drafts),
            "hello",
            POISON,
            "ababab",
            POISON,
        ],
        env={**os.environ, "VLLM_PLUGINS": "", "OMP_NUM_THREADS": "1"},
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert run.returncode == 0, run.stdout[-5000:] + run.stderr[-5000:]
    assert "safe sampler active on 2/2 workers" in run.stdout
    results = json.loads((tmp_path / "results.json").read_text())
    assert results[::2] == [tiny_llama.greedy(prompt, 12) for prompt in ("hello", "ababab")]
    assert all(message.startswith("invalid_logits") for message in results[1::2])
