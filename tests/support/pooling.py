"""Real pooling checkpoints with one NaN in the embedding of one word, and texts for them."""

import shutil
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

FILE = "model.safetensors"
BAD_WORD = "banana"
QUERY = "What is the capital of France?"
GOOD = ["The river runs to the sea.", "Paris is the capital of France."]
BAD = f"I ate a {BAD_WORD}."


class Poisoned:
    def __init__(self, name, path, model_class):
        shutil.copytree(Path(hf_hub_download(name, FILE)).parent, path, dirs_exist_ok=True)
        self.path, self.tokenizer = str(path), AutoTokenizer.from_pretrained(path)
        self.model = model_class.from_pretrained(name).eval().requires_grad_(False)
        weights = {key: value.clone() for key, value in load_file(path / FILE).items()}
        (table,) = (value for key, value in weights.items() if "word_embeddings" in key)
        table[self.tokenizer.convert_tokens_to_ids(BAD_WORD), 7] = torch.nan
        save_file(weights, path / FILE)

    def forward(self, *texts):
        return self.model(**self.tokenizer(*texts, return_tensors="pt"))

    def embed(self, text):
        pooled = self.forward(text).last_hidden_state[0].mean(dim=0)
        return torch.nn.functional.normalize(pooled, dim=0)

    def score(self, query, document):
        return self.forward(query, document).logits.item()
