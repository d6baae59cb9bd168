"""Options and registration: all that is settled before a model loads."""

import json
from types import SimpleNamespace

import pytest
from transformers.models.mpt.modeling_mpt import build_mpt_alibi_tensor

from tests.models.checkpoints import INTERNLM_20B, MPT_7B
from vllm_safe_sampler import models

pytestmark = pytest.mark.slow


def model_config(path, config, **options):
    from vllm.config import ModelConfig

    (path / "config.json").write_text(json.dumps(config))
    return ModelConfig(str(path), **options)


def with_attention(**options):
    return MPT_7B | {"attn_config": MPT_7B["attn_config"] | options}


@pytest.mark.parametrize(
    ("config", "name"),
    [
        (with_attention(alibi=False), "attn_config.alibi=false"),
        (with_attention(prefix_lm=True), "attn_config.prefix_lm=true"),
        (with_attention(rope=True), "attn_config.rope=true"),
        (with_attention(sliding_window_size=64), "attn_config.sliding_window_size=64"),
        (with_attention(attn_type="multiquery_attention"), "attn_type=.multiquery_attention"),
        (with_attention(attn_type="grouped_query_attention"), "attn_type=.grouped_query_attention"),
        (MPT_7B | {"ffn_config": {"ffn_type": "mptglu"}}, 'ffn_config.ffn_type="mptglu"'),
        (MPT_7B | {"norm_type": "rmsnorm"}, 'norm_type="rmsnorm"'),
        (MPT_7B | {"logit_scale": "half"}, 'logit_scale="half"'),
        (INTERNLM_20B | {"rotary": {"base": 1, "type": "yarn"}}, 'rotary.type="yarn"'),
        (INTERNLM_20B | {"hidden_act": "gelu"}, 'hidden_act="gelu"'),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unsupported_option_is_refused_by_name(tmp_path, config, name):
    with pytest.raises(ValueError, match=name):
        model_config(tmp_path, config)


def test_what_later_exports_spell_out_is_accepted(tmp_path):
    config = with_attention(attn_pdrop=0.1, clip_qkv=6, rope=False, sliding_window_size=-1) | {
        "ffn_config": {"ffn_type": "mptmlp", "fc_type": "torch"},
        "embedding_fraction": 1,
        "logit_scale": 2,
    }
    loaded = model_config(tmp_path, config)
    assert loaded.uses_alibi
    assert (loaded.max_model_len, loaded.hf_config.attn_config.clip_qkv) == (128, 6)


def test_overrides_count(tmp_path):
    overrides = {"rotary": {"base": 1e6, "type": "origin"}, "bias": True}
    config = model_config(tmp_path, INTERNLM_20B, hf_overrides=overrides).hf_config
    assert (config.rope_parameters["rope_theta"], config.attention_bias) == (1e6, True)
    with pytest.raises(ValueError, match="prefix_lm"):
        model_config(tmp_path, MPT_7B, hf_overrides={"attn_config": {"prefix_lm": True}})


@pytest.mark.parametrize("bias_max", [8, 16])
def test_alibi_slopes_for_any_head_count(bias_max):
    from vllm_safe_sampler.models.mpt import alibi_slopes

    for num_heads in range(1, 130):
        one_step_back = build_mpt_alibi_tensor(num_heads, 2, bias_max)[:, 0, 0]
        assert alibi_slopes(num_heads, bias_max) == pytest.approx((-one_step_back).tolist())


def test_an_architecture_that_vllm_has_is_left_alone():
    from vllm.model_executor.models.registry import _ModelRegistry

    registry = _ModelRegistry()
    registry.register_model("MPTForCausalLM", "theirs:MPT")
    models.register(SimpleNamespace(ModelRegistry=registry))
    assert {name: it.module_name for name, it in registry.models.items()} == {
        "MPTForCausalLM": "theirs",
        "MptForCausalLM": "vllm_safe_sampler.models.mpt",
        "InternLMForCausalLM": "vllm_safe_sampler.models.internlm",
    }


def test_an_unfamiliar_vllm_costs_only_a_warning(monkeypatch):
    warnings = []
    monkeypatch.setattr(models.logger, "warning", lambda text, error: warnings.append(str(error)))
    models.register(SimpleNamespace())
    models.register_configs(SimpleNamespace())
    assert ["ModelRegistry" in warnings[0], "_CONFIG_REGISTRY" in warnings[1]] == [True, True]
