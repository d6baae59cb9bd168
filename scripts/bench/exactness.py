"""How often float rounding changes a token. Every draw has its own seed and parameters."""

import itertools
from argparse import Namespace
from collections.abc import Callable, Iterator

import torch

from bench.inputs import SPREADS, kernels_for, make_logits, make_params, real_kinds
from bench.report import Table
from vllm_safe_sampler.sampling import fused_reference
from vllm_safe_sampler.sampling.rows import RowParams

_SYNTHETIC_VOCAB = 50_000
# The reference sorts every row, so most of a CPU's draws come from shortened rows.
_PLANS = {
    "cpu": [("reference", 2048, 6400), ("reference", None, 200), ("stock vLLM", 2048, 5)],
    "cuda": [("reference", None, 6400), ("stock vLLM", None, 6400)],
    "interpreter": [("reference", 500, 1), ("stock vLLM", 500, 1)],
}


def run(options: Namespace) -> Iterator[Table]:
    from scripts.harness.stock_kernels import stock_sample

    oracles = {
        "reference": lambda logits, params: fused_reference.fused_sample(logits, params)[0],
        "stock vLLM": stock_sample,
    }
    table = Table("Tokens that differ", ["Compared with", "Rows", "Draws", "Different"])
    for oracle, length, batches in _PLANS[options.device]:
        outcomes = torch.cat(
            list(itertools.islice(_differences(oracles[oracle], length, options.device), batches))
        )
        rows = f"the {length:,} best tokens" if length else "whole"
        table.rows.append([oracle, rows, f"{len(outcomes):,}", f"{outcomes.sum():,}"])
    yield table


def _differences(oracle: Callable, length: int | None, device: str) -> Iterator[torch.Tensor]:
    pools = [
        make_logits(kind, 1024, _SYNTHETIC_VOCAB, device, torch.float32)
        for kind in [*real_kinds(device), *SPREADS]
    ]
    if length:
        pools = [pool.gather(1, pool.topk(length).indices.sort().values) for pool in pools]
    dtypes = itertools.cycle([torch.bfloat16, torch.float32, torch.float16, torch.bfloat16])
    for pool, dtype in zip(itertools.cycle(pools), dtypes):
        logits = pool[torch.randint(len(pool), (2 if device == "interpreter" else 64,))].to(dtype)
        params = _random_params(logits)
        yield kernels_for(device).fused_sample(logits, params)[0] != oracle(logits, params)


def _random_params(logits: torch.Tensor) -> RowParams:
    """No row is greedy, and every row has a nucleus, whose edge is where rounding shows."""
    rows, vocab = logits.shape
    top_k, min_p = (2 * (vocab / 2) ** torch.rand(rows)).int(), torch.rand(rows) ** 4 / 4
    return make_params(
        logits,
        temperature=0.5 + torch.rand(rows),
        top_k=torch.where(torch.rand(rows) < 0.4, top_k, vocab),
        top_p=0.999 - 0.7 * torch.rand(rows) ** 2,
        min_p=torch.where(torch.rand(rows) < 0.2, min_p, 0),
    )
