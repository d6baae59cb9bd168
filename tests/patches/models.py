"""Tiny models that count, "w5" then "w6", until "w100" overflows float16 in their first layer."""

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

VOCAB, EOS, OVERFLOWING = 256, 255, 100
SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 128,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    "eos_token_id": EOS,
}


def words(start, stop):
    return [f"w{token}" for token in range(start, stop)]


def make_tokenizer():
    tokenizer = Tokenizer(
        models.WordLevel({word: i for i, word in enumerate(words(0, VOCAB))}, "w0")
    )
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=f"w{EOS}")
    tokenizer.chat_template = "{{ messages[0].content }}"
    return tokenizer


@torch.no_grad()
def plant_overflow(embedding, value_projection):
    """One token alone uses feature 0, and the projection takes it past 65504."""
    embedding.normal_()
    embedding[:, 0] = 0
    embedding[:, 1:] -= embedding[:, 1:].mean(dim=1, keepdim=True)
    embedding[OVERFLOWING, 0] = 8
    value_projection[0, 0] = 30000


@torch.no_grad()
def counting_model(config_class):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config_class(**SIZES)).eval()
    embedding, attention = model.model.embed_tokens.weight, model.model.layers[0].self_attn
    plant_overflow(embedding, attention.v_proj.weight)
    attention.o_proj.weight[:, 0] = 0  # So the count goes on, in a dtype that has the range.
    model.lm_head.weight.copy_(embedding.roll(1, dims=0) / 4)
    return model
