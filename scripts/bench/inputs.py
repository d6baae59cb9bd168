"""The logits and sampling parameters that the sections share."""

from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from vllm_safe_sampler.sampling.kernels import backend
from vllm_safe_sampler.sampling.rows import RowParams

MODELS = {"SmolLM2": "HuggingFaceTB/SmolLM2-135M-Instruct", "GPT-2": "openai-community/gpt2"}
# Standard deviations. A top-p of 0.9 keeps some ten tokens of a peaked row and 90% of a flat one.
SPREADS = {"peaked": 6.0, "broad": 2.0, "flat": 0.1}
SETTINGS: dict[str, dict[str, Any]] = {
    "temperature 0.8": {"temperature": 0.8},
    "top-p 0.9": {"temperature": 0.8, "top_p": 0.9},
    "top-k 50, top-p 0.9": {"temperature": 0.8, "top_k": 50, "top_p": 0.9},
}

_CACHE = Path(__file__).resolve().parents[2] / "build" / "bench"
_OPENINGS = [
    "Once upon a time",
    "The capital of France is",
    "def merge_sort(items):",
    "Dear hiring committee,",
    "To make bread, first",
    "In 1969, the",
    "Q: What is 17 times 3? A:",
    "The patient reported",
]


def kernels_for(device: str) -> ModuleType:
    return backend(device == "cpu")


def tensor_device(device: str) -> str:
    return "cuda" if device == "cuda" else "cpu"


def grid(device: str) -> list[tuple[int, int]]:
    if device == "interpreter":
        return [(2, 500)]
    batches = (1, 8, 128, 256) if device == "cuda" else (1, 8, 64, 256)
    return [(rows, vocab) for rows in batches for vocab in (32_000, 131_072, 262_144)]


def real_kinds(device: str) -> list[str]:
    return [] if device == "interpreter" else list(MODELS)


def make_logits(
    kind: str, rows: int, vocab: int, device: str, dtype: torch.dtype = torch.bfloat16
) -> torch.Tensor:
    """A model's rows have its own vocabulary size."""
    if kind in MODELS:
        pool = _real_logits(kind)
        logits = pool[torch.randperm(max(rows, len(pool)))[:rows] % len(pool)]
    else:
        logits = torch.randn(rows, vocab, device=tensor_device(device)).mul_(SPREADS[kind])
    return logits.to(tensor_device(device), dtype)


def make_params(logits: torch.Tensor, **settings: Any) -> RowParams:
    """Fresh seeds. Seeded and unseeded requests differ only in who chose theirs."""
    rows, device = len(logits), logits.device
    tables = {
        name: torch.as_tensor(value, dtype=torch.int32 if name == "top_k" else torch.float32)
        .expand(rows)
        .contiguous()
        .to(device)
        for name, value in settings.items()
    }
    seeds, positions = torch.randint(2**62, (2, rows), device=device)
    return RowParams(torch.arange(rows, device=device), positions % 4096, seeds=seeds, **tables)


def shape_label(logits: torch.Tensor) -> str:
    return f"{logits.shape[0]} x {logits.shape[1]:,}"


@cache
def _real_logits(kind: str) -> torch.Tensor:
    """256 rows: the logits that the model samples its own continuations from."""
    path = _CACHE / f"{kind}.pt"
    if not path.exists():
        from transformers import AutoModelForCausalLM, AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(MODELS[kind], padding_side="left")
        tokenizer.pad_token = tokenizer.eos_token
        model = AutoModelForCausalLM.from_pretrained(MODELS[kind], dtype=torch.float32)
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            output = model.generate(
                **tokenizer(_OPENINGS, padding=True, return_tensors="pt"),
                do_sample=True,
                min_new_tokens=32,
                max_new_tokens=32,
                output_logits=True,
                return_dict_in_generate=True,
                pad_token_id=tokenizer.eos_token_id,
            )
        _CACHE.mkdir(parents=True, exist_ok=True)
        torch.save(torch.cat(output.logits), path)
    return torch.load(path)
