"""The samplers that ours is timed beside on a CPU. None of them checks the logits."""

from argparse import Namespace
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from bench.inputs import make_params
from bench.llama import llama_chain

# Takes the index of one of the batches that it was built for.
Peer = Callable[[int], Any]


def peers(batches: list[torch.Tensor], settings: dict, options: Namespace) -> dict[str, Peer]:
    greedy = settings["temperature"] == 0
    if greedy:
        samplers = {"torch.argmax": partial(torch.argmax, dim=-1)}
    else:
        samplers = {
            "vLLM, torch": _vllm_torch(batches[0], settings),
            "multinomial": _multinomial(**settings),
        }
    found: dict[str, Peer] = {
        name: lambda step, sampler=sampler: sampler(batches[step])
        for name, sampler in samplers.items()
    }
    if options.llama and not greedy:
        found["llama.cpp"] = llama_chain(options.llama, batches, **settings)
    return found


def _vllm_torch(example: torch.Tensor, settings: dict) -> Callable:
    """vLLM's torch filters, then its Gumbel argmax with noise from torch."""
    from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch

    params = make_params(example, **settings)

    def sample(logits: torch.Tensor) -> torch.Tensor:
        logits = logits.to(torch.float32, copy=True).div_(params.temperature[:, None])
        logits = apply_top_k_top_p_pytorch(logits, params.top_k, params.top_p, allow_cpu_sync=True)
        return logits.sub_(torch.rand_like(logits).log_().neg_().log_()).argmax(dim=-1)

    return sample


def _multinomial(temperature: float, top_k: int = 0, top_p: float = 1) -> Callable:
    """What transformers' `generate` does."""
    from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

    warpers = [TemperatureLogitsWarper(temperature)]
    warpers += [TopKLogitsWarper(top_k)] if top_k else []
    warpers += [TopPLogitsWarper(top_p)] if top_p < 1 else []

    def sample(logits: torch.Tensor) -> torch.Tensor:
        logits = logits.float()
        for warper in warpers:
            logits = warper(None, logits)
        return torch.multinomial(logits.softmax(dim=-1), 1)

    return sample
