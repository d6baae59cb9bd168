"""An image's embedding has a cache of its own, which a retry must not trust."""

import pytest
import torch
import transformers
from PIL import Image

from scripts.harness.offline import engine, generate

pytestmark = pytest.mark.engine


def save_tiny_llava(path, tiny_llama):
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        tiny_llama.path, extra_special_tokens={"image_token": "zz"}
    )
    vision = transformers.CLIPVisionConfig(
        hidden_size=32, intermediate_size=32, num_hidden_layers=2, num_attention_heads=1
    )
    vision.image_size, vision.patch_size = 16, 8
    config = transformers.LlavaConfig(
        vision_config=vision,
        text_config=transformers.AutoConfig.from_pretrained(tiny_llama.path),
        image_token_index=tokenizer.image_token_id,
    )
    config.architectures = ["LlavaForConditionalGeneration"]
    config.save_pretrained(path)
    images = transformers.CLIPImageProcessor(size={"shortest_edge": 16}, crop_size=16)
    transformers.LlavaProcessor(
        images,
        tokenizer,
        patch_size=8,
        num_additional_image_tokens=1,
        vision_feature_select_strategy="default",
    ).save_pretrained(path)


def spoil_next_image(wrapper):
    def spoil(module, inputs, output):
        hook.remove()
        return output * torch.nan

    modules = wrapper.worker.model_runner.get_model().named_modules()
    projector = next(module for name, module in modules if name.endswith("multi_modal_projector"))
    hook = projector.register_forward_hook(spoil)


def test_one_off_fault_in_the_image_encoder_heals(tiny_llama, tmp_path):
    save_tiny_llava(tmp_path, tiny_llama)
    prompt = {
        "prompt": "zz hello",
        "multi_modal_data": {"image": Image.new("RGB", (16, 16), "red")},
    }
    with engine(str(tmp_path), load_format="dummy") as llm:
        llm.collective_rpc(spoil_next_image)
        (healed,), (later,) = generate(llm, prompt), generate(llm, prompt)
    assert (healed.finish_reason, healed.safe_sampler["retries"]) == ("length", 1)
    assert (later.token_ids, later.safe_sampler) == (healed.token_ids, None)
