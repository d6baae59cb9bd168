"""Greedy tokens and logprobs beside transformers'."""

import json

import pytest
from transformers import AutoModelForCausalLM

from scripts.harness.offline import engine
from tests.models import checkpoints

pytestmark = pytest.mark.engine


def test_mpt_7b(tmp_path):
    checkpoint = checkpoints.mpt(tmp_path)
    # The folder names remote code and has none, so this also shows that none is run.
    with engine(checkpoint.path, trust_remote_code=True) as llm:
        checkpoint.check_engine(llm)
    assert AutoModelForCausalLM.from_pretrained(tmp_path).config.n_heads == 4


def test_mpt_with_every_option(tmp_path):
    checkpoint = checkpoints.mpt(tmp_path, **checkpoints.EVERY_MPT_OPTION)
    with engine(checkpoint.path) as llm:
        checkpoint.check_engine(llm)


def test_mpt_saved_by_transformers_on_the_triton_kernel_under_policy_off(tmp_path):
    attention = {**checkpoints.MPT_7B["attn_config"], "clip_qkv": 1.5}
    checkpoint = checkpoints.mpt(tmp_path, attn_config=attention, n_heads=3, d_model=96, n_layers=1)
    checkpoint.model.config.expansion_ratio = 2  # transformers saves this and builds 4.
    checkpoint.model.save_pretrained(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["architectures"] == ["MptForCausalLM"]
    with engine(checkpoint.path, "off", attention_backend="TRITON_ATTN") as llm:
        checkpoint.check_engine(llm)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"bias": True, "rotary": {"base": 500, "type": "origin"}},
        {"without": ("bias", "rotary", "num_key_value_heads")},
    ],
    ids=["20b", "biases-and-another-base", "defaults-expect-biases-that-are-not-saved"],
)
def test_internlm(tmp_path, changes):
    checkpoint = checkpoints.internlm(tmp_path, **changes)
    with engine(checkpoint.path) as llm:
        checkpoint.check_engine(llm)
