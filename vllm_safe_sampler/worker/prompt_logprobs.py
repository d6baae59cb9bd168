"""Verdicts for the rows behind prompt logprobs, which bypass the sampler."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from typing_extensions import override
from vllm.v1.worker.gpu.sample.prompt_logprob import PromptLogprobsWorker

from vllm_safe_sampler.contract.verdict import Verdict

if TYPE_CHECKING:
    from vllm.v1.worker.gpu.input_batch import InputBatch

TensorFn = Callable[[torch.Tensor], torch.Tensor]


@dataclass
class PromptVerdicts:
    """One step's verdicts, on their way to the host."""

    by_row: torch.Tensor
    # Request id: the rows that it scores, and the prompt position that the first one scores.
    spans: dict[str, tuple[slice, int]]

    def faults(self) -> Iterator[tuple[str, dict[int, Verdict]]]:
        for req_id, (rows, position) in self.spans.items():
            verdicts = self.by_row.numpy()[rows]
            if faults := {position + int(i): Verdict(verdicts[i]) for i in verdicts.nonzero()[0]}:
                yield req_id, faults


class SafePromptLogprobsWorker(PromptLogprobsWorker):
    def set_up(self, guard: TensorFn) -> None:
        self._guard = guard
        self._verdicts: list[PromptVerdicts] = []

    def take_verdicts(self) -> list[PromptVerdicts]:
        """This step's."""
        verdicts, self._verdicts = self._verdicts, []
        return verdicts

    @override
    def compute_prompt_logprobs(
        self,
        logits_fn: TensorFn,
        hidden_states: torch.Tensor,
        input_batch: InputBatch,
        all_token_ids: torch.Tensor,
        num_computed_tokens: torch.Tensor,
        prompt_lens: np.ndarray,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        guarded = _GuardedLogits(logits_fn, hidden_states, self._guard)
        state = all_token_ids, num_computed_tokens, prompt_lens
        result = super().compute_prompt_logprobs(
            guarded, hidden_states, input_batch, *state, *args, **kwargs
        )
        self._keep(guarded, input_batch, prompt_lens, self.uses_prompt_logprobs)
        return result

    @override
    def compute_prompt_token_id_logprobs(
        self,
        logits_fn: TensorFn,
        hidden_states: torch.Tensor,
        input_batch: InputBatch,
        prompt_lens: np.ndarray,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        guarded = _GuardedLogits(logits_fn, hidden_states, self._guard)
        result = super().compute_prompt_token_id_logprobs(
            guarded, hidden_states, input_batch, prompt_lens, *args, **kwargs
        )
        # vLLM computes only the rows of requests that ask, so all others read as healthy.
        self._keep(guarded, input_batch, prompt_lens, asking_slots=None)
        return result

    def _keep(
        self,
        guarded: _GuardedLogits,
        batch: InputBatch,
        prompt_lens: np.ndarray,
        asking_slots: np.ndarray | None,
    ) -> None:
        if not guarded.chunks:
            return
        by_row = guarded.chunks[0][1].new_zeros(batch.num_tokens)
        for first_row, verdicts in guarded.chunks:
            by_row[first_row : first_row + len(verdicts)] = verdicts
        spans = {}
        for i, (req_id, slot) in enumerate(zip(batch.req_ids, batch.idx_mapping_np, strict=False)):
            resumed = prompt_lens[slot] < batch.prefill_len_np[i]  # Its scores have been sent.
            computed = int(batch.num_computed_prefill_tokens_np[i])
            first = max(computed, int(self.prompt_logprob_start[slot]))
            end = min(computed + int(batch.num_scheduled_tokens[i]), int(prompt_lens[slot]) - 1)
            if (asking_slots is None or asking_slots[slot]) and not resumed and first < end:
                row = int(batch.query_start_loc_np[i]) - computed
                spans[req_id] = slice(row + first, row + end), first + 1
        # vLLM's own output copy is queued after this one, and is waited for.
        self._verdicts.append(PromptVerdicts(by_row.to("cpu", non_blocking=True), spans))


class _GuardedLogits:
    """vLLM turns hidden states into logits a chunk at a time, and does not say which chunk."""

    def __init__(self, logits_fn: TensorFn, hidden_states: torch.Tensor, guard: TensorFn) -> None:
        self._logits_fn, self._hidden_states, self._guard = logits_fn, hidden_states, guard
        self.chunks: list[tuple[int, torch.Tensor]] = []  # The first row, and the verdicts.

    def __call__(self, chunk: torch.Tensor) -> torch.Tensor:
        logits = self._logits_fn(chunk)
        offset = chunk.storage_offset() - self._hidden_states.storage_offset()
        self.chunks.append((int(offset) // self._hidden_states.stride(0), self._guard(logits)))
        return logits
