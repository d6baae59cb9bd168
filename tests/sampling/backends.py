"""Runs one set of tests over both sets of kernels, and makes their inputs."""

import importlib
from dataclasses import dataclass
from types import ModuleType

import pytest
import torch

from vllm_safe_sampler.sampling.rows import RowParams

DTYPES = [torch.bfloat16, torch.float16, torch.float32]
LAYOUTS = ["dense", "padded", "every other token", "transposed"]


@dataclass
class Backend:
    kernels: ModuleType
    device: str
    interpreted: bool

    def size(self, compiled, interpreted):
        """Triton's interpreter is thousands of times slower, so it gets the smaller size."""
        return interpreted if self.interpreted else compiled


def load_backend(name):
    if name == "cpu":
        pytest.importorskip("numba")
    kernels = importlib.import_module(f"vllm_safe_sampler.sampling.{name}")
    on_gpu = name == "gpu" and torch.cuda.is_available()
    return Backend(kernels, "cuda" if on_gpu else "cpu", name == "gpu" and not on_gpu)


def lay_out(logits, layout, device):
    """A view with the values of `logits`, and the tensor it is part of. The rest of that is NaN."""
    rows, vocab = logits.shape
    shape, select = {
        "dense": ((rows, vocab), lambda whole: whole),
        "padded": ((rows + 2, vocab + 8), lambda whole: whole[1:-1, 3:-5]),
        "every other token": ((rows, 2 * vocab), lambda whole: whole[:, ::2]),
        "transposed": ((vocab, rows), lambda whole: whole.T),
    }[layout]
    whole = torch.full(shape, torch.nan, dtype=logits.dtype, device=device)
    return select(whole).copy_(logits), whole


def bits(logits):
    """For comparisons that tell -0 from 0 and match NaN with NaN."""
    return logits.cpu().view(torch.int32 if logits.itemsize == 4 else torch.int16)


def random_logits(rows, vocab, dtype=torch.float32):
    """Rows from flat to peaked, around levels from GPT-2's -100 to 20."""
    spread = 10 ** torch.empty(rows, 1).uniform_(-1.5, 0.8)
    level = torch.tensor([0.0, 0.0, 20.0, -100.0])[torch.randint(4, (rows, 1))]
    return (torch.randn(rows, vocab) * spread + level).to(dtype)


def faulty_logits(vocab, dtype):
    """Every kind of row that the guard tells apart, and those on the borders between kinds."""
    limit = max(1, vocab // 100)
    extreme = torch.finfo(dtype).max
    plans = [
        [],
        [(torch.nan, 1)],
        [(-torch.nan, 1)],
        [(torch.nan, limit)],
        [(torch.nan, limit), (-torch.nan, 1)],
        [(torch.nan, vocab)],
        [(torch.inf, 1)],
        [(torch.inf, 2), (torch.nan, 1)],
        [(-torch.inf, vocab - 1)],
        [(-torch.inf, vocab)],
        [(-torch.inf, vocab - 1), (torch.nan, 1)],
        [(-torch.inf, vocab - 2), (torch.nan, 1)],
        [(extreme, 1), (-extreme, 1), (-0.0, 1)],
        [(-extreme, vocab)],
    ]
    logits = random_logits(len(plans) + 2, vocab, dtype)
    for row, plan in zip(logits, plans, strict=False):
        free = torch.randperm(vocab)
        for value, count in plan:
            row[free[: max(count, 0)]] = value
            free = free[max(count, 0) :]
    # The NaNs nearest to each infinity, at each end of a row.
    bits(logits)[-2, 0] = bits(torch.tensor(torch.inf, dtype=dtype)) + 1
    bits(logits)[-1, -1] = bits(torch.tensor(-torch.inf, dtype=dtype)) + 1
    return logits


def row_params(rows, temperature=1.0, top_k=None, top_p=None, min_p=None):
    """Random seeds and positions. Each row's values land in a random slot of larger tables."""
    slots = torch.randperm(rows + 3)[:rows]

    def table(values, dtype):
        if values is None:
            return None
        values = torch.as_tensor(values, dtype=dtype).expand(rows)
        return torch.ones(rows + 3, dtype=dtype).index_copy_(0, slots, values)

    return RowParams(
        slots=slots.int(),
        positions=torch.randint(1 << 20, (rows,)),
        temperature=table(temperature, torch.float32),
        seeds=table(torch.randint(-(2**63), 2**63 - 1, (rows,)), torch.int64),
        top_k=table(top_k, torch.int32),
        top_p=table(top_p, torch.float32),
        min_p=table(min_p, torch.float32),
    )


def mixed_params(rows, vocab):
    """A batch in which each row has its own mix of filters, and some rows are greedy."""

    def sometimes(values, off, share):
        return torch.where(torch.rand(rows) < share, values, off)

    return row_params(
        rows,
        temperature=sometimes(sometimes(0.05 + 2 * torch.rand(rows), 1, 0.8), 0, 0.9),
        top_k=sometimes((vocab ** torch.rand(rows)).int(), vocab, 0.5),
        top_p=sometimes(1 - torch.rand(rows) ** 2, 1, 0.6),
        min_p=sometimes(torch.rand(rows) ** 4, 0, 0.3),
    )


def to_device(params, device):
    return RowParams(*(None if table is None else table.to(device) for table in params))
