"""The flag beside vLLM's other features."""

import json
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file

from scripts.harness.offline import generate
from scripts.harness.tiny import save_tokenizer
from tests.float16 import checkpoints
from tests.float16.checkpoints import FAMILIES, TEXT
from tests.support.releases import since

pytestmark = pytest.mark.engine


def linears(checkpoint):
    modules = checkpoint.model.model.named_modules(prefix="model")
    return {name: module for name, module in modules if isinstance(module, torch.nn.Linear)}


def merge_an_adapter(checkpoint, path):
    """Saves one for every linear layer, and adds it to transformers' weights."""
    generator, weights = torch.Generator().manual_seed(0), {}
    for name, linear in linears(checkpoint).items():
        a = torch.randn(8, linear.in_features, generator=generator) / 8
        b = torch.randn(linear.out_features, 8, generator=generator) * linear.weight.std()
        linear.weight += b @ a
        weights |= {
            f"base_model.model.{name}.lora_{x}.weight": it for x, it in [("A", a), ("B", b)]
        }
    path.mkdir()
    targets = sorted({name.rpartition(".")[2] for name in linears(checkpoint)})
    config = {"r": 8, "lora_alpha": 8, "target_modules": targets, "peft_type": "LORA"}
    (path / "adapter_config.json").write_text(json.dumps(config))
    save_file(weights, path / "adapter_model.safetensors")
    return str(path)


def test_lora_and_prompt_embeddings_under_policy_off(start, tmp_path):
    from vllm.lora.request import LoRARequest

    checkpoint = FAMILIES["Llama"](tmp_path)
    ((prompt, tokens),) = checkpoints.clear_answers(checkpoint, 1).items()
    embeddings = checkpoint.model.model.embed_tokens.weight[checkpoint.tokenizer.encode(prompt)]
    with start(checkpoint, "off", enable_lora=True, enable_prompt_embeds=True) as llm:
        (output,) = generate(llm, {"prompt_embeds": embeddings.half()})
        assert list(output.token_ids) == tokens
        checkpoint = checkpoints.overflowing("Llama", tmp_path / "overflowing")
        llm.collective_rpc("reload_weights", kwargs={"weights_path": checkpoint.path})
        checkpoints.check(llm, checkpoint)
        adapter = LoRARequest("tuned", 1, merge_an_adapter(checkpoint, tmp_path / "adapter"))
        checkpoints.check(llm, checkpoint, lora_request=adapter)


def save_as_awq(checkpoint):
    """Four bits a weight, with one scale for each output. transformers gets the rounded weights."""
    weights = dict(checkpoint.model.named_parameters())

    def packed(values):
        shifts = 4 * torch.tensor([0, 4, 1, 5, 2, 6, 3, 7])
        return (values.long().unflatten(-1, (-1, 8)) << shifts).sum(-1).int()

    for name in linears(checkpoint):
        weight = weights.pop(f"{name}.weight").T
        scales = (weight.abs().amax(0, keepdim=True) / 7).half()
        levels = (weight / scales).round()
        weight.copy_(levels * scales)
        scales = scales.repeat(len(weight) // 64, 1)
        weights[f"{name}.qweight"] = packed(levels + 8).contiguous()
        weights[f"{name}.qzeros"] = packed(torch.full_like(scales, 8))
        weights[f"{name}.scales"] = scales
    save_file(weights, Path(checkpoint.path, "model.safetensors"))
    config = {"quant_method": "awq", "bits": 4, "group_size": 64, "zero_point": True}
    return {"hf_overrides": {"quantization_config": config}}


@pytest.fixture
def awq(tmp_path, monkeypatch):
    """On vLLM's Triton kernels, as the one that it picks for a CPU is not in its CUDA wheel."""
    from vllm.model_executor.layers.quantization import auto_awq

    monkeypatch.setenv("VLLM_USE_TRITON_AWQ", "1")
    monkeypatch.setattr(auto_awq, "AutoAWQMarlinLinearMethod", auto_awq.AutoAWQLinearMethod)
    checkpoint = checkpoints.overflowing("Llama", tmp_path, num_hidden_layers=1)
    options = save_as_awq(checkpoint) | {"max_num_batched_tokens": 32, "max_num_seqs": 1}
    return SimpleNamespace(
        checkpoint=checkpoint, options=options, method=auto_awq.AutoAWQLinearMethod
    )


def test_awq_with_biases(start, awq):
    with start(awq.checkpoint, **awq.options) as llm:
        checkpoints.check(llm, awq.checkpoint, count=1, length=2)


def test_a_kernel_that_keeps_its_own_bias_is_refused(start, awq, monkeypatch):
    stock = awq.method.apply
    monkeypatch.setattr(awq.method, "apply", lambda it, at, x, bias: stock(it, at, x, at.bias))
    with pytest.raises(ValueError, match=r"layers\.0\.self_attn\.o_proj adds a bias that cannot"):
        start(awq.checkpoint, **awq.options).__enter__()


@pytest.fixture
def fp8(monkeypatch):
    """Loading FP8 weights needs one compiled op, which vLLM's CUDA wheel has only for GPUs."""

    def quantise(weight, scale=None, **options):
        scale = weight.abs().amax().float()[None] / 448 if scale is None else scale
        return (weight / scale).to(torch.float8_e4m3fn), scale

    monkeypatch.setattr("vllm._custom_ops.scaled_fp8_quant", quantise)


def test_dynamic_fp8_is_as_close_to_transformers_as_without_the_flag(start, tmp_path, fp8):
    checkpoint, errors = FAMILIES["Llama"](tmp_path), {}
    expected = checkpoint.logprobs(TEXT, [0])[0].tolist()
    for flag in False, True:
        with start(checkpoint, flag=flag, quantization="fp8", max_logprobs=-1) as llm:
            (output,) = generate(llm, TEXT, max_tokens=1, logprobs=-1, detokenize=False)
        served = output.logprobs[0].items()
        errors[flag] = sum(abs(entry.logprob - expected[token]) for token, entry in served)
    assert errors[True] < 1.5 * errors[False]


def test_a_fixed_scale_for_activations_is_refused(start, tmp_path, fp8):
    checkpoint = FAMILIES["Mistral"](tmp_path)
    config = {"quantization_config": {"quant_method": "fp8", "activation_scheme": "static"}}
    with pytest.raises(ValueError, match="o_proj quantises its input with a fixed input_scale"):
        start(checkpoint, load_format="dummy", hf_overrides=config).__enter__()


def save_gemma3_with_vision(path):
    special = {"boi_token": "zx", "image_token": "zy", "eoi_token": "zz"}
    save_tokenizer(path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(path, extra_special_tokens=special)
    tokenizer.add_tokens(["\n" * count for count in range(1, 5)])  # vLLM looks these up.
    images = transformers.Gemma3ImageProcessor(size={"height": 16, "width": 16})
    processor = transformers.Gemma3Processor(images, tokenizer, image_seq_length=4)
    processor.save_pretrained(path)
    text = {"vocab_size": len(tokenizer), "initializer_range": 0.15}
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 1, "image_size": 16, "patch_size": 8}
    config = transformers.Gemma3Config(
        text_config=checkpoints.SIZES | checkpoints.TOKENS | text,
        vision_config=vision | {"vision_use_head": False},
        mm_tokens_per_image=4,
        **{f"{name}_index": getattr(tokenizer, f"{name}_id") for name in special},
    )
    torch.manual_seed(0)
    model = transformers.Gemma3ForConditionalGeneration(config).eval().requires_grad_(False)
    model.model.multi_modal_projector.mm_input_projection_weight.normal_()
    config.architectures = [type(model).__name__]
    config.save_pretrained(path)
    as_published = re.compile(r"vision_tower\.(?!vision_model)")
    weights = {
        as_published.sub("vision_tower.vision_model.", name): weight
        for name, weight in model.named_parameters()
    }
    save_file(weights, path / "model.safetensors")
    return processor, model


def test_gemma3_with_an_image(start, tmp_path):
    processor, model = save_gemma3_with_vision(tmp_path)
    image = Image.radial_gradient("L").convert("RGB")
    inputs = processor(text="zx is", images=image, return_tensors="pt")
    expected = model(**inputs).logits[0, -1].log_softmax(-1)
    with start(SimpleNamespace(path=str(tmp_path)), max_num_seqs=1) as llm:
        prompt = {"prompt": "zx is", "multi_modal_data": {"image": image}}
        (output,) = generate(llm, prompt, max_tokens=1, logprobs=5)
    for token, entry in output.logprobs[0].items():
        assert entry.logprob == pytest.approx(expected[token].item(), abs=0.03)


@since("0.31", "draft models in its V2 model runner")
def test_a_draft_model_is_scaled_too(start, tmp_path):
    checkpoint = checkpoints.overflowing("Qwen3", tmp_path)
    drafts = {"method": "draft_model", "model": checkpoint.path, "num_speculative_tokens": 2}
    with start(checkpoint, speculative_config=drafts, disable_log_stats=False) as llm:
        checkpoints.check(llm, checkpoint)
        counts = {metric.name: metric for metric in llm.get_metrics()}
    accepted, drafted = (counts[f"vllm:spec_decode_num_{x}_tokens"] for x in ("accepted", "draft"))
    assert accepted.value > drafted.value / 2


def test_eagle_is_served_since_it_reads_only_the_final_norms_output(start, tiny_llama, tmp_path):
    drafts = {"method": "eagle", "model": tiny_llama.save_eagle(tmp_path)}
    drafts["num_speculative_tokens"] = 1
    with start(tiny_llama, dtype="float32", speculative_config=drafts) as llm:
        assert list(generate(llm, TEXT, max_tokens=3)[0].token_ids) == tiny_llama.greedy(TEXT, 3)


@pytest.mark.parametrize("family", ["Llama", "Gemma2"])
def test_it_compiles_as_one_graph_under_a_key_of_its_own(start, tmp_path, monkeypatch, family):
    from vllm.compilation.caching import aot_compile_hash_factors
    from vllm.engine.arg_utils import EngineArgs

    from vllm_safe_sampler.float16.startup import CACHE_KEY

    # Undoes what `--no-gpu` sets. vLLM compiles with `fullgraph=True`, so a break would raise.
    monkeypatch.setattr(EngineArgs, "enforce_eager", property(lambda _: False, lambda *_: None))
    monkeypatch.setenv("VLLM_CPU_CI_ENV", "1")  # Dynamo without Inductor.
    checkpoint = checkpoints.overflowing(family, tmp_path)
    with start(checkpoint) as llm:
        checkpoints.check(llm, checkpoint)
        (decoder,) = llm.collective_rpc(lambda wrapper: wrapper.worker.get_model().model)
        assert decoder.compiled
        key = aot_compile_hash_factors(decoder.vllm_config)
        del decoder.vllm_config.additional_config[CACHE_KEY]
        assert aot_compile_hash_factors(decoder.vllm_config) != key


def test_tensor_and_pipeline_parallelism(start, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_COMPILE_DISABLE", "1")  # Or each worker compiles its embedding mask.
    checkpoint = checkpoints.overflowing("Llama", tmp_path)
    with start(checkpoint, tensor_parallel_size=2, pipeline_parallel_size=2) as llm:
        checkpoints.check(llm, checkpoint)
