"""NaN in the state of a hybrid model, with vLLM's Triton kernels for Mamba 2."""

import pytest
import torch
from transformers import GraniteMoeHybridConfig, GraniteMoeHybridForCausalLM

from scripts.harness.offline import engine, generate
from scripts.harness.tiny import EOS, POISON, VOCAB_SIZE, save_tokenizer

pytestmark = pytest.mark.engine

BLOCK_SIZE, TOKENS_PER_STEP, NUM_BLOCKS = 16, 24, 12
TEXT = "the quick brown fox jumps over the lazy dog"
# With three output tokens, these reach each way in which vLLM starts or moves a state.
PROMPTS = {
    "one token": TEXT[:1],
    "decodes into a new block": TEXT[1:BLOCK_SIZE],
    "fills its block": TEXT[2 : 2 + BLOCK_SIZE],
    "chunked prefill": TEXT[3 : 3 + 2 * BLOCK_SIZE + 1],
}


class TinyHybrid:
    def __init__(self, path):
        self.path, self.tokenizer = str(path), save_tokenizer(path)
        torch.manual_seed(0)
        config = GraniteMoeHybridConfig(
            vocab_size=VOCAB_SIZE,
            hidden_size=64,
            shared_intermediate_size=128,
            num_local_experts=0,
            num_experts_per_tok=0,
            num_hidden_layers=2,
            layer_types=["mamba", "attention"],
            num_attention_heads=2,
            mamba_expand=1,
            mamba_n_heads=1,
            mamba_d_state=16,
            mamba_chunk_size=16,
            max_position_embeddings=64,
            initializer_range=0.2,
            tie_word_embeddings=False,
            bos_token_id=None,
            eos_token_id=EOS,
            pad_token_id=None,
        )
        self.model = GraniteMoeHybridForCausalLM(config).eval().requires_grad_(False)
        (poison_id,) = self.tokenizer.encode(POISON)
        self.model.model.embed_tokens.weight[poison_id] = torch.nan
        self.model.lm_head.weight[[EOS, poison_id]] = 0
        self.model.model.layers[0].mamba.A_log.fill_(-4)  # The state outlasts the prompts.
        self.model.save_pretrained(path)

    def check(self, prompt, output, mark=None):
        assert (output.finish_reason, output.safe_sampler) == ("length", mark)
        tokens = torch.tensor([self.tokenizer.encode(prompt) + output.token_ids[:-1]])
        logits = self.model(tokens, use_cache=False).logits[0, -len(output.token_ids) :]
        best = logits.log_softmax(-1).max(-1)
        assert output.token_ids == best.indices.tolist()
        assert output.cumulative_logprob == pytest.approx(best.values.sum().item(), abs=1e-3)


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return TinyHybrid(tmp_path_factory.mktemp("tiny-hybrid"))


@pytest.fixture(scope="module", params=[True, False], ids=["prefix-caching", "no-prefix-caching"])
def running_llm(hybrid, request):
    with engine(
        hybrid.path,
        enable_prefix_caching=request.param,
        max_num_batched_tokens=TOKENS_PER_STEP,
        max_num_seqs=4,
        num_gpu_blocks_override=NUM_BLOCKS,
    ) as llm:
        assert llm.llm_engine.vllm_config.cache_config.block_size == BLOCK_SIZE
        yield llm


@pytest.fixture
def llm(running_llm):
    assert running_llm.reset_prefix_cache()
    for state in mamba_states(running_llm):
        state.zero_()
    return running_llm


def mamba_states(llm):
    """The convolution's state and the recurrent one. Each has a row for every block."""
    layers = llm.llm_engine.vllm_config.compilation_config.static_forward_context
    return layers["model.layers.0.mixer"].kv_cache


def blocks_with_nan(llm):
    return mamba_states(llm)[1].flatten(1).isnan().any(1).sum()


def test_the_kernels_are_those_of_a_gpu(llm):
    from vllm.model_executor.layers.mamba.ops import causal_conv1d, ssd_combined, ssu_dispatch

    assert ssu_dispatch.get_mamba_ssu_backend().name == "triton"
    assert causal_conv1d.causal_conv1d_fn.__module__ == causal_conv1d.__name__
    assert ssd_combined._mamba_chunk_scan_combined_fwd.__module__ == ssd_combined.__name__


def test_nan_in_every_free_state_reaches_no_request(llm, hybrid):
    for prompt in PROMPTS.values():
        assert llm.reset_prefix_cache()
        for state in mamba_states(llm):
            state[1:] = torch.nan  # Block 0 is padding, and is never handed out.
        hybrid.check(prompt, *generate(llm, prompt, 3, logprobs=0))


def test_a_poisonous_request_harms_neither_its_batch_nor_later_requests(llm, hybrid):
    before, dead, after = generate(llm, ["abc", f"de{POISON}", "fgh"], 2, logprobs=0)
    assert dead.stop_reason.startswith("invalid_logits: ")
    hybrid.check("abc", before)
    hybrid.check("fgh", after)

    left_behind = blocks_with_nan(llm)
    prompts = list(PROMPTS.values())
    for prompt, output in zip(prompts, generate(llm, prompts, 3, logprobs=0), strict=True):
        hybrid.check(prompt, output)
    assert blocks_with_nan(llm) < left_behind  # They were given its blocks.


def test_a_fault_in_the_live_state_heals_and_is_not_cached(llm, hybrid):
    from vllm import SamplingParams

    prompt, inner = PROMPTS["chunked prefill"], llm.llm_engine
    inner.add_request("struck", prompt, SamplingParams(temperature=0, max_tokens=2, logprobs=0))
    inner.step()  # The first chunk. With prefix caching, later requests may start from its state.
    recurrent = mamba_states(llm)[1]
    scheduler = inner.engine_core.engine_core.scheduler
    (request,) = scheduler.running
    layer_groups = [group.layer_names for group in scheduler.kv_cache_config.kv_cache_groups]
    by_group = scheduler.kv_cache_manager.get_block_ids(request.request_id)
    held = by_group[layer_groups.index(["model.layers.0.mixer"])]
    recurrent[[block for block in held if block]] = torch.nan
    while inner.has_unfinished_requests():
        outputs = inner.step()
    hybrid.check(prompt, outputs[0].outputs[0], {"repaired_steps": 0, "retries": 1})

    shares_a_block = prompt[: BLOCK_SIZE + 2]
    hybrid.check(shares_a_block, *generate(llm, shares_a_block, 1, logprobs=0))
