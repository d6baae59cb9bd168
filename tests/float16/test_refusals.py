"""What the flag will not scale, and where it stands aside."""

import argparse
import json
import os
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from scripts.harness.offline import generate
from tests.float16 import checkpoints
from tests.float16.checkpoints import FAMILIES, TEXT
from vllm_safe_sampler import flags, settings
from vllm_safe_sampler.attach import inspection, table
from vllm_safe_sampler.float16 import FLAG, CannotScaleError, startup


def test_the_flag_reaches_the_settings_that_go_to_other_nodes():
    parser = argparse.ArgumentParser()
    flags.add_to(parser)
    with mock.patch.dict(os.environ):
        plain = settings.identity()
        assert flags.apply(*parser.parse_known_args(["model", "--safe-float16"])) == ["model"]
        assert settings.current()[settings.FLOAT16] == "1"
        assert settings.identity() != plain
        os.environ[settings.FLOAT16] = "64"
        with pytest.raises(ValueError, match="SAFE_SAMPLER_FLOAT16 must be 1 or 0"):
            settings.current()


@pytest.fixture
def llama_on_an_unfit_vllm(monkeypatch):
    monkeypatch.setattr(table, "NEEDS", [table.Need(["vllm.envs"], "", "RENAMED", option=FLAG)])
    monkeypatch.setattr(inspection, "inspect_vllm", inspection.inspect_vllm.__wrapped__)
    model = SimpleNamespace(dtype=torch.float16, architectures=["LlamaForCausalLM"])
    return SimpleNamespace(model_config=model, speculative_config=None, additional_config={})


def test_the_table_has_the_flags_names():
    assert inspection.inspect_vllm(FLAG).num_names > 20


def test_a_name_that_vllm_lacks_is_told(llama_on_an_unfit_vllm, monkeypatch):
    monkeypatch.setenv(settings.FLOAT16, "1")
    with pytest.raises(CannotScaleError, match=r"has no vllm\.envs\.RENAMED\. The tested releases"):
        startup.check_config(lambda: llama_on_an_unfit_vllm)


@pytest.mark.parametrize(("version", "is_offered"), [(table.NEWEST, True), ("9.0", False)])
def test_only_an_untested_release_is_read_for_a_hint(
    llama_on_an_unfit_vllm, monkeypatch, version, is_offered
):
    monkeypatch.setenv(settings.FLOAT16, "0")
    monkeypatch.setattr("importlib.metadata.version", lambda name: version)
    assert startup.can_offer(llama_on_an_unfit_vllm) == is_offered


@pytest.mark.engine
class TestOnAnEngine:
    @pytest.fixture
    def refusal(self, start):
        def refusal(checkpoint, **options):
            with pytest.raises(ValueError, match="--safe-float16 cannot be used") as caught:
                start(checkpoint, **options).__enter__()
            return str(caught.value)

        return refusal

    def test_another_architecture(self, start, refusal, tmp_path):
        # Llama's module names, and other arithmetic.
        checkpoint = checkpoints.from_config("granite", tmp_path)
        assert "does not know the architecture GraniteForCausalLM" in refusal(checkpoint)
        with start(checkpoint, dtype="bfloat16") as llm:
            assert generate(llm, TEXT, max_tokens=1)[0].finish_reason == "length"
        with start(checkpoint, flag=False) as llm:
            llm.apply_model(lambda model: [it.data.fill_(1e4) for it in model.parameters()] and 0)
            assert "try --dtype bfloat16. " in generate(llm, TEXT, max_tokens=1)[0].stop_reason

    def test_an_option_that_wires_a_layer_differently(self, refusal, tmp_path):
        option = "apply_residual_connection_post_layernorm"
        assert option in refusal(FAMILIES["BLOOM"](tmp_path, **{option: True}))

    def test_a_drafter_that_reads_the_residual_stream(self, refusal, tiny_llama, tmp_path):
        drafts = {"method": "eagle3", "model": tiny_llama.save_eagle(tmp_path)}
        message = refusal(tiny_llama, speculative_config=drafts | {"num_speculative_tokens": 1})
        assert "method eagle3 may read the hidden states" in message

    def test_layers_that_are_built_otherwise(self, refusal, tmp_path):
        checkpoint = FAMILIES["GLM-4"](tmp_path)
        assert "has no mlp.act_fn" in refusal(checkpoint, model_impl="transformers")

    def test_remote_code_under_a_known_name(self, refusal, tmp_path, monkeypatch):
        checkpoint = FAMILIES["Llama"](tmp_path / "model")
        (tmp_path / "model" / "custom.py").write_text(REMOTE_CODE)
        monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path))
        config = tmp_path / "model" / "config.json"
        auto_map = {"AutoModel": "custom.LlamaModel"}
        config.write_text(json.dumps(json.loads(config.read_text()) | {"auto_map": auto_map}))
        message = refusal(checkpoint, model_impl="transformers", trust_remote_code=True)
        assert "the model's layers are custom code, from transformers_modules" in message


REMOTE_CODE = """
from transformers.models.llama import modeling_llama as llama

class LlamaDecoderLayer(llama.LlamaDecoderLayer):
    pass

class LlamaModel(llama.LlamaModel):
    def __init__(self, config):
        super().__init__(config)
        for layer in self.layers:
            layer.__class__ = LlamaDecoderLayer
"""
