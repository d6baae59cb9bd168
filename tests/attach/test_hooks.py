"""Arming, each time in a new process."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from vllm_safe_sampler import settings
from vllm_safe_sampler.attach import hooks
from vllm_safe_sampler.attach.table import TESTED_RELEASES, Need

SERVE = ("-m", "vllm_safe_sampler.serve")
COUNT_LAYERS = """
import importlib, wrapt
from vllm_safe_sampler.attach import hooks, table
import vllm.sampling_params
hooks.install(), hooks.install()
layers = set()
hooked = [need for need in table.GUARDS_NEEDS if need.hook and not need.setting]
for need in hooked:
    owner = importlib.import_module(next(filter(importlib.util.find_spec, need.modules[::-1])))
    function = getattr(getattr(owner, need.owner) if need.owner else owner, need.name, None)
    count = 0
    while function is not None:
        count += getattr(function, "__globals__", None) is vars(hooks)
        function = getattr(function, "__wrapped__", None)
    layers.add(count / sum(str(it) == str(need) for it in hooked))
print("layers", layers)
"""


def python(*args, **env):
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("SAFE_", "TRITON_"))}
    env = {**inherited, "CUDA_VISIBLE_DEVICES": "", **env}
    run = subprocess.run([sys.executable, *args], env=env, capture_output=True, text=True)
    return run.returncode, run.stdout + run.stderr


def test_import_loads_neither_torch_nor_vllm():
    code = "import sys, vllm_safe_sampler; print({'torch', 'vllm', 'ray'} & set(sys.modules))"
    assert python("-c", code) == (0, "set()\n")


def test_wrong_policy_stops_the_command_with_the_choices():
    status, output = python(*SERVE, "model", "--safe-sampler-policy=lax")
    assert status == 2
    assert "repair, strict, observe, off; got 'lax'" in output


@pytest.mark.parametrize("policy", ["repair", "off"])
@pytest.mark.parametrize(
    "code", ["import vllm.outputs; install()", "install(); import vllm.outputs"]
)
def test_a_hook_without_its_target_stops_all_but_off_however_late(tmp_path, policy, code):
    (tmp_path / "vllm").mkdir()
    (tmp_path / "vllm/__init__.py").touch()
    (tmp_path / "vllm/outputs.py").touch()
    code = f"from vllm_safe_sampler.attach.hooks import install; {code}"
    status, output = python("-c", code, PYTHONPATH=str(tmp_path), SAFE_SAMPLER_POLICY=policy)
    assert bool(status) == (policy == "repair")
    for text in "vllm.outputs.RequestOutput.add", TESTED_RELEASES, "SAFE_SAMPLER_POLICY=off":
        assert (text in output) == (policy == "repair")


@pytest.mark.parametrize(
    ("fields", "policies"),
    [
        ({}, {"repair", "strict"}),
        ({"also_under": ["observe"]}, {"repair", "strict", "observe"}),
        ({"also_under": ["observe", "off"], "setting": "safe_float16"}, set(settings.Policy)),
        ({"also_under": ["observe", "off"], "setting": "wants_no_gpu"}, set()),
    ],
)
def test_a_hook_runs_under_the_policies_and_the_setting_of_its_entry(monkeypatch, fields, policies):
    monkeypatch.setenv(settings.FLOAT16, "1")
    monkeypatch.setenv(settings.NO_GPU, "0")
    monkeypatch.setattr(hooks, "is_hooked", lambda stock: True, raising=False)
    module = SimpleNamespace(is_hooked=lambda: False)
    hooks._patch(module, Need(["vllm"], "", "is_hooked()", "attach.hooks:is_hooked", **fields))
    for policy in settings.Policy:
        monkeypatch.setenv(settings.POLICY, policy)
        assert module.is_hooked() == (policy in policies)


@pytest.mark.slow
@pytest.mark.parametrize(("policy", "layers"), [("repair", 1.0), ("off", 0.0)])
def test_each_hook_is_applied_once_and_under_off_not_at_all(policy, layers):
    assert f"layers {{{layers}}}" in python("-c", COUNT_LAYERS, SAFE_SAMPLER_POLICY=policy)[1]


@pytest.mark.slow
def test_help_shows_our_flags_and_vllms():
    status, output = python(*SERVE, "--help=all")
    assert status == 0
    assert "--safe-sampler-policy" in output
    assert "--tensor-parallel-size" in output


@pytest.mark.slow
def test_without_a_gpu_the_error_mentions_the_flag():
    status, output = python(*SERVE, "model")
    assert status
    assert "pass --no-gpu" in output.splitlines()[-1]
