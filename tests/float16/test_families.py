"""Each architecture: the scaling is exact, and cures an overflow."""

import pytest
import torch

from scripts.harness.offline import generate
from tests.float16 import checkpoints
from tests.float16.checkpoints import FAMILIES, FLOAT16_MAX, TEXT, multiply, peak
from vllm_safe_sampler.float16.startup import scale_rank

pytestmark = pytest.mark.engine


def model_of(llm):
    return llm.collective_rpc(lambda wrapper: wrapper.worker.get_model())[0]


def all_logits(llm):
    (output,) = generate(llm, TEXT, max_tokens=2, logprobs=-1, ignore_eos=True, detokenize=False)
    return [{token: entry.logprob for token, entry in step.items()} for step in output.logprobs]


def weights_and_buffers(model):
    tensors = dict(model.named_parameters()) | dict(model.named_buffers())
    return {name: tensor.tolist() for name, tensor in tensors.items()}


@pytest.mark.parametrize("family", FAMILIES)
def test_in_float32_no_logit_and_no_weight_changes(start, tmp_path, family):
    options = {"dtype": "float32", "logprobs_mode": "raw_logits", "max_logprobs": -1}
    with start(FAMILIES[family](tmp_path), flag=False, **options) as llm:
        model, streams = model_of(llm), []
        layers = next(it for it in model.modules() if isinstance(it, torch.nn.ModuleList))
        layers[-1].register_forward_hook(lambda _, args, out: streams.append(out[0].clone()))
        before = all_logits(llm), weights_and_buffers(model)
        llm.collective_rpc(scale_rank)
        assert (all_logits(llm), weights_and_buffers(model)) == before
    assert torch.equal(streams[0], streams[2] * 64)


@pytest.mark.parametrize("family", FAMILIES)
def test_an_overflow_is_an_error_without_the_flag_and_answered_with_it(
    start, tmp_path, monkeypatch, family
):
    checkpoint = checkpoints.overflowing(family, tmp_path)
    with monkeypatch.context() as patch:
        if family in ("Gemma2", "Gemma3", "GLM-4"):
            with pytest.raises(ValueError, match="does not support float16"):
                start(checkpoint, flag=False).__enter__()
            patch.setattr("vllm.config.model._FLOAT16_NOT_SUPPORTED_MODELS", {})
        with start(checkpoint, flag=False) as llm:
            (output,) = generate(llm, TEXT)
    assert output.stop_reason.startswith("invalid_logits")
    assert "try --dtype bfloat16 or --safe-float16." in output.stop_reason
    with start(checkpoint) as llm:
        checkpoints.check(llm, checkpoint)


def test_report_mpt_7b_prints_answers_where_float16_overflows(start, tmp_path):
    from vllm import SamplingParams

    checkpoint = checkpoints.overflowing("MPT", tmp_path)
    prompts = [
        "Hello, my name is",
        "The president of the United States is",
        "The capital of France is",
        "The future of AI is",
    ]
    with start(checkpoint) as llm:
        outputs = llm.generate(prompts, SamplingParams(temperature=0.8, top_p=0.95))
    for output in outputs:
        (answer,) = output.outputs
        assert answer.text
        assert answer.finish_reason in ("length", "stop")


@pytest.fixture(scope="module")
def llama(start, tmp_path_factory):
    """Its weights arrive later, as a trainer's do."""
    with start(FAMILIES["Llama"](tmp_path_factory.mktemp("llama")), load_format="dummy") as llm:
        llm.collective_rpc("update_config", args=({"load_config": {"load_format": "auto"}},))
        yield llm


def reaching(place, size, path):
    """A Llama whose first layer reaches `size` in that place."""
    checkpoint = FAMILIES["Llama"](path)
    layer = checkpoint.model.model.layers[0]
    attention, mlp = layer.self_attn, layer.mlp
    # Larger inputs, so that the weights need not be too large for float16 themselves.
    multiply(attention.v_proj, 256)
    multiply(layer.post_attention_layernorm, 64)
    module = getattr(attention if place == "o_proj" else mlp, place, mlp.up_proj)
    if place == "product":
        multiply(module, size / peak(checkpoint, mlp.down_proj, of_input=True))
    else:
        multiply(module, size / peak(checkpoint, module))
    if place in ("gate_proj", "up_proj"):  # The other factor keeps their product in range.
        other = mlp.up_proj if place == "gate_proj" else mlp.gate_proj
        multiply(other, 1 / peak(checkpoint, other))
    if place != "down_proj":
        multiply(mlp.down_proj, 1000 / peak(checkpoint, mlp.down_proj))
    return checkpoints.save(checkpoint)


@pytest.mark.parametrize("place", ["o_proj", "gate_proj", "up_proj", "product", "down_proj"])
def test_the_range_is_64_times_float16s_after_a_weight_update(llama, tmp_path, place):
    checkpoint = reaching(place, 63.5 * FLOAT16_MAX, tmp_path)
    llama.collective_rpc("reload_weights", kwargs={"weights_path": checkpoint.path})
    (output,) = generate(llama, TEXT, max_tokens=1, logprobs=5)
    expected = checkpoint.logprobs(TEXT, [0])[0]
    for token, entry in output.logprobs[0].items():
        assert entry.logprob == pytest.approx(expected[token].item(), abs=0.03)


def test_beyond_that_the_error_no_longer_offers_the_flag(llama, tmp_path):
    checkpoint = reaching("down_proj", 65 * FLOAT16_MAX, tmp_path)
    llama.collective_rpc("reload_weights", kwargs={"weights_path": checkpoint.path})
    assert "try --dtype bfloat16. " in generate(llama, TEXT, max_tokens=1)[0].stop_reason
