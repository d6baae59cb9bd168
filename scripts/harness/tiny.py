"""A tiny random Llama on disk, and transformers' answers for it."""

import itertools
import json
import string

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

VOCAB_SIZE = 2048
EOS = 0
# This character's embedding is NaN, so it ruins exactly the prompts that hold it.
POISON = "~"


def save_tokenizer(path):
    """One token for each byte of a prompt. The rest are letter pairs that only the model writes."""
    pairs = map("".join, itertools.product(string.ascii_letters, repeat=2))
    tokens = ["</s>", *sorted(pre_tokenizers.ByteLevel.alphabet()), *pairs][:VOCAB_SIZE]
    tokenizer = Tokenizer(models.BPE({token: id for id, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    fast = PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>")
    fast.chat_template = "{% for message in messages %}{{ message['content'] }}{% endfor %}"
    fast.save_pretrained(path)
    return fast


class TinyLlama:
    def __init__(self, path, seed=0, poisoned=True):
        self.path = str(path)
        self.tokenizer = save_tokenizer(path)
        (self.poison_id,) = self.encode(POISON)
        torch.manual_seed(seed)
        config = LlamaConfig(
            vocab_size=VOCAB_SIZE,
            hidden_size=64,
            intermediate_size=128,
            num_hidden_layers=2,
            num_attention_heads=2,
            max_position_embeddings=256,
            initializer_range=0.2,  # Large enough that every token depends on its context.
            bos_token_id=None,
            eos_token_id=EOS,
        )
        self.model = LlamaForCausalLM(config).eval().requires_grad_(False)
        if poisoned:
            self.model.model.embed_tokens.weight[self.poison_id] = torch.nan
        # A logit of 0 is far below the best: neither is written unless a request forces it.
        self.model.lm_head.weight[[EOS, self.poison_id]] = 0
        self.model.save_pretrained(path)

    def encode(self, text):
        return self.tokenizer.encode(text)

    def logprobs(self, token_ids, banned=()):
        """Row i is the distribution of token i + 1."""
        logits = self.model(torch.tensor([token_ids])).logits[0]
        logits[:, list(banned)] = -torch.inf
        return logits.log_softmax(-1)

    def greedy(self, prompt, count, banned=()):
        tokens = self.encode(prompt)
        for _ in range(count):
            tokens.append(int(self.logprobs(tokens, banned)[-1].argmax()))
        return tokens[-count:]

    def save_eagle(self, path):
        """A drafter that is nearly always wrong."""
        config = {**self.model.config.to_dict(), "num_hidden_layers": 1}
        (path / "config.json").write_text(json.dumps(config))
        weights = {
            name: weight.clone()
            for name, weight in self.model.model.state_dict().items()
            if name.startswith(("layers.0.", "embed")) and "input_layernorm" not in name
        }
        save_file({**weights, "fc.weight": torch.eye(64, 128)}, path / "model.safetensors")
        return str(path)

    def save_lora(self, path, scale):
        """An adapter whose weights are all `scale`: 0 changes nothing, and NaN ruins everything."""
        path.mkdir()
        config = {"r": 8, "lora_alpha": 8, "target_modules": ["q_proj"], "peft_type": "LORA"}
        (path / "adapter_config.json").write_text(json.dumps(config))
        prefix = "base_model.model.model.layers.0.self_attn.q_proj"
        weights = {
            f"{prefix}.lora_A.weight": torch.ones(8, 64),
            f"{prefix}.lora_B.weight": torch.full((64, 8), float(scale)),
        }
        save_file(weights, path / "adapter_model.safetensors")
        return str(path)
