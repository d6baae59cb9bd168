"""Verdicts for the rows behind prompt logprobs, which bypass the sampler."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from typing_extensions import override
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.sample.prompt_logprob import PromptLogprobsWorker

from vllm_safe_sampler.contract.verdict import Verdict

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
    guard: TensorFn
    # This step's verdicts, for the runner to collect.
    pending: list[PromptVerdicts]

    @override
    def compute_prompt_logprobs(
        self, logits_fn: TensorFn, hidden_states: torch.Tensor, batch: InputBatch, *state: Any
    ) -> Any:
        return self._guarded(
            super().compute_prompt_logprobs,
            lambda req_id, slot: self.uses_prompt_logprobs[slot],
            logits_fn,
            hidden_states,
            batch,
            *state,
        )

    @override
    def compute_prompt_token_id_logprobs(
        self, logits_fn: TensorFn, hidden_states: torch.Tensor, batch: InputBatch, *state: Any
    ) -> Any:
        # Only the rows of requests that ask are computed, so all others read as healthy.
        return self._guarded(
            super().compute_prompt_token_id_logprobs,
            lambda req_id, slot: True,
            logits_fn,
            hidden_states,
            batch,
            *state,
        )

    def _guarded(
        self,
        compute: Callable[..., Any],
        asks: Callable[[str, int], bool],
        logits_fn: TensorFn,
        hidden_states: torch.Tensor,
        batch: InputBatch,
        *state: Any,
    ) -> Any:
        chunks = []

        def guarded_logits(chunk: torch.Tensor) -> torch.Tensor:
            logits = logits_fn(chunk)
            offset = chunk.storage_offset() - hidden_states.storage_offset()
            chunks.append((offset // hidden_states.stride(0), self.guard(logits)))
            return logits

        result = compute(guarded_logits, hidden_states, batch, *state)
        if chunks:
            by_row = chunks[0][1].new_zeros(batch.num_tokens)
            for first_row, verdicts in chunks:
                by_row[first_row : first_row + len(verdicts)] = verdicts
            spans = dict(self._spans(batch, asks, prompt_lens=state[-1]))
            # vLLM's own output copy is queued after this one, and is waited for.
            self.pending.append(PromptVerdicts(by_row.to("cpu", non_blocking=True), spans))
        return result

    def _spans(
        self, batch: InputBatch, asks: Callable[[str, int], bool], prompt_lens: np.ndarray
    ) -> Iterator[tuple[str, tuple[slice, int]]]:
        for i, (req_id, slot) in enumerate(zip(batch.req_ids, batch.idx_mapping_np, strict=False)):
            resumed = prompt_lens[slot] < batch.prefill_len_np[i]  # Its scores have been sent.
            computed = int(batch.num_computed_prefill_tokens_np[i])
            first = max(computed, int(self.prompt_logprob_start[slot]))
            end = min(computed + int(batch.num_scheduled_tokens[i]), int(prompt_lens[slot]) - 1)
            if asks(req_id, slot) and not resumed and first < end:
                row = int(batch.query_start_loc_np[i]) - computed
                yield req_id, (slice(row + first, row + end), first + 1)
