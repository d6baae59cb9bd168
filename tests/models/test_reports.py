"""The MPT-7B and InternLM-20B crash reports, on tiny checkpoints."""

import contextlib
import os
import subprocess
import sys
from unittest import mock

import pytest

from scripts.harness.offline import engine
from tests.models import checkpoints
from tests.support.ray_cluster import ray_cluster  # noqa: F401

REMOTE_CONFIG = """
from transformers import PreTrainedConfig

class InternLMConfig(PreTrainedConfig):
    model_type = "internlm"
"""
LOAD_EACH = """
import sys
from vllm.config import ModelConfig

for model in sys.argv[1:]:
    try:
        ModelConfig(model, trust_remote_code=True)
    except ValueError as error:
        print(error)
assert "vllm_safe_sampler" not in sys.modules
"""


@pytest.mark.slow
def test_stock_vllm_refuses_both(tmp_path):
    mpt = checkpoints.mpt(tmp_path / "mpt", auto_map={})
    auto_map = {"AutoConfig": "configuration_internlm.InternLMConfig"}
    internlm = checkpoints.internlm(tmp_path / "internlm", auto_map=auto_map)
    (tmp_path / "internlm" / "configuration_internlm.py").write_text(REMOTE_CONFIG)
    command = [sys.executable, "-c", LOAD_EACH, mpt.path, internlm.path]
    env = {**os.environ, "VLLM_PLUGINS": "", "HF_MODULES_CACHE": str(tmp_path / "modules")}
    printed = subprocess.run(command, env=env, stdout=subprocess.PIPE, text=True, check=True).stdout
    assert "MPTForCausalLM was supported in vLLM until" in printed
    assert "InternLMForCausalLM was supported in vLLM until" in printed


@pytest.mark.engine
def test_report_mpt_7b_samples_in_float16(tmp_path):
    from vllm import SamplingParams

    checkpoint = checkpoints.mpt(tmp_path)
    prompts = [
        "Hello, my name is",
        "The president of the United States is",
        "The capital of France is",
        "The future of AI is",
    ]
    with engine(checkpoint.path, dtype="float16") as llm:
        outputs = llm.generate(prompts, SamplingParams(temperature=0.8, top_p=0.95))
    for output in outputs:
        (answer,) = output.outputs
        assert answer.text
        assert answer.finish_reason in ("length", "stop")
        steps = (checkpoint.logprobs(output.prompt, answer.token_ids) / 0.8).softmax(-1)
        for probs, token in zip(steps, answer.token_ids, strict=True):
            assert probs[probs > probs[token]].sum() < 0.96  # It lies in transformers' nucleus.


@contextlib.contextmanager
def on_two_ray_workers(checkpoint, cluster):
    import ray

    options = {"tensor_parallel_size": 2, "distributed_executor_backend": "ray"}
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, cluster))
        stack.callback(ray.shutdown)
        yield stack.enter_context(engine(checkpoint.path, **options))


@pytest.mark.engine
def test_report_internlm_20b_starts_on_ray_and_answers_rightly(tmp_path, ray_cluster):  # noqa: F811
    checkpoint = checkpoints.internlm(tmp_path)
    with on_two_ray_workers(checkpoint, ray_cluster) as llm:
        checkpoint.check_engine(llm)


@pytest.mark.engine
def test_mpt_with_every_option_on_ray(tmp_path, ray_cluster):  # noqa: F811
    checkpoint = checkpoints.mpt(tmp_path, **checkpoints.EVERY_MPT_OPTION)
    with on_two_ray_workers(checkpoint, ray_cluster) as llm:
        checkpoint.check_engine(llm)
