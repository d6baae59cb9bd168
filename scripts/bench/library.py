"""The library calls beside what they replace, on healthy float32 input."""

from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial

import torch
from transformers import AutoModelForCausalLM, BloomConfig

from bench.report import Table, duration
from bench.timing import race
from vllm_safe_sampler.library.generation import safe_generate
from vllm_safe_sampler.library.probs import safe_multinomial, sanitize_probs

MODES = {
    "greedy": {},
    "sampling": {"do_sample": True, "repetition_penalty": 1.1},
    "2 beams": {"num_beams": 2},
}


def run(options: Namespace) -> Iterator[Table]:
    device = "cuda" if options.device == "cuda" else "cpu"
    yield _probabilities(device)
    yield _generation(device)


def _probabilities(device: str) -> Table:
    header = ["Shape", "`torch.multinomial`", "`safe_multinomial`", "`sanitize_probs`"]
    table = Table("One draw from each row of probabilities", header)
    for rows, columns in [(1, 100), (1, 32000), (64, 128256), (65536, 16)]:
        probs = torch.randn(rows, columns, device=device).softmax(dim=-1)
        calls = [partial(draw, probs, 1) for draw in (torch.multinomial, safe_multinomial)]
        calls.append(partial(sanitize_probs, probs))
        table.rows.append([f"{rows:,} x {columns:,}", *_beside_the_first(calls, device)])
    return table


def _generation(device: str) -> Table:
    header = [
        "Mode, batch x vocabulary",
        "`generate`",
        "`remove_invalid_values`",
        "`safe_generate`",
    ]
    note = (
        "The model is a one-layer BLOOM with 32 features, which hides little of the guard's cost."
    )
    table = Table("Generating 16 tokens", header, note=note)
    for rows, vocab_size in [(1, 1000), (8, 250880)]:
        config = BloomConfig(vocab_size=vocab_size, hidden_size=32, n_layer=1, n_head=4)
        model = AutoModelForCausalLM.from_config(config).eval().to(device)
        prompts = torch.randint(4, vocab_size, (rows, 8), device=device)
        batch = {"input_ids": prompts, "attention_mask": torch.ones_like(prompts)}
        batch |= {"max_new_tokens": 16, "eos_token_id": None, "pad_token_id": 3}
        for name, mode in MODES.items():
            stock = partial(model.generate, **batch, **mode)
            safe = partial(safe_generate, model, **batch, **mode)
            cells = _beside_the_first(
                [stock, partial(stock, remove_invalid_values=True), safe], device
            )
            table.rows.append([f"{name}, {rows} x {vocab_size:,}", *cells])
    return table


def _beside_the_first(calls: list[Callable[[], object]], device: str) -> list[str]:
    named = {str(i): lambda _, call=call: call() for i, call in enumerate(calls)}
    first, *others = race(named, device, seconds=1).values()
    return [duration(first), *(f"{seconds / first:.2f}x" for seconds in others)]
