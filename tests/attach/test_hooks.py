"""Arming, each time in a new process."""

import os
import subprocess
import sys

import pytest

from vllm_safe_sampler.attach.seams import UnprotectedError, adopt

SERVE = ("-m", "vllm_safe_sampler.serve")
COUNT_LAYERS = """
import importlib, wrapt
import vllm_safe_sampler.attach.hooks as hooks
import vllm.sampling_params
hooks.install(), hooks.install()
layers = set()
for module, targets in hooks.HOOKS.items():
    for target in targets:
        function = wrapt.resolve_path(importlib.import_module(module), target)[2]
        count = 0
        while function is not None:
            count += getattr(function, "__globals__", None) is vars(hooks)
            function = getattr(function, "__wrapped__", None)
        layers.add(count)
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
    assert "repair, strict, off; got 'lax'" in output


@pytest.mark.parametrize("policy", ["repair", "off"])
def test_a_vllm_without_our_seams_starts_only_under_off(tmp_path, policy):
    (tmp_path / "vllm").mkdir()
    (tmp_path / "vllm/__init__.py").touch()
    (tmp_path / "vllm/outputs.py").touch()
    code = "import vllm.outputs, vllm_safe_sampler.attach.hooks as hooks; hooks.install()"
    status, output = python("-c", code, PYTHONPATH=str(tmp_path), SAFE_SAMPLER_POLICY=policy)
    assert bool(status) == (policy == "repair")
    for text in "vllm.outputs.RequestOutput.add", "vllm.v1.engine.core", "SAFE_SAMPLER_POLICY=off":
        assert (text in output) == (policy == "repair")


def test_an_override_of_nothing_is_refused():
    from typing_extensions import override

    class Stock:
        pass

    class Ours(Stock):
        @override
        def renamed(self):
            pass

    with pytest.raises(UnprotectedError, match=r"no Stock\.renamed"):
        adopt(Stock(), Ours)


@pytest.mark.slow
@pytest.mark.parametrize(("policy", "layers"), [("repair", 1), ("off", 0)])
def test_each_target_is_patched_once_and_under_off_not_at_all(policy, layers):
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
