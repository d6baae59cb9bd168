"""Scores the rows that the scheduler asks for, without waiting for the device."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch
from typing_extensions import override
from vllm.utils.torch_utils import async_tensor_h2d

from vllm_safe_sampler.attach.seams import adopt
from vllm_safe_sampler.audits.orders import (
    NUM_TOKENS_COMPARED,
    ORDERS,
    SCORES,
    Order,
    Scores,
)
from vllm_safe_sampler.worker.output import ReportingOutput
from vllm_safe_sampler.worker.runner import SafeModelRunner

if TYPE_CHECKING:
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.outputs import ModelRunnerOutput
    from vllm.v1.worker.gpu.input_batch import InputBatch

# vLLM has not set memory aside for these logits.
ROWS_AT_ONCE = 128
_NO_ADAPTERS = SimpleNamespace(add_lora_logits=lambda logits, *args: logits)

# By request: token ids and their scores, which are on their way to the host.
Pending = dict[str, tuple[torch.Tensor, torch.Tensor]]


class ScoringRunner(SafeModelRunner):
    _orders: dict[str, Order] | None = None
    _pending: Pending | None = None

    @override
    def add_requests(self, scheduler_output: SchedulerOutput) -> None:
        """vLLM calls this in every step."""
        self._orders, self._pending = vars(scheduler_output).get(ORDERS), None
        super().add_requests(scheduler_output)

    @override
    def sample(self, hidden_states: torch.Tensor, input_batch: InputBatch, *args: Any) -> Any:
        if not self._orders:
            return super().sample(hidden_states, input_batch, *args)
        step = _Step(self._orders, input_batch, self.decode_query_len)
        stock = self.model.compute_logits

        def compute_logits(sampled_states: torch.Tensor) -> torch.Tensor:
            logits = stock(sampled_states)
            step.score_sampled_rows(logits)  # Now, before vLLM masks them in place.
            return logits

        with _shadowed(self.model, "compute_logits", compute_logits):
            result = super().sample(hidden_states, input_batch, *args)
        step.force_tokens(result[0].sampled_token_ids)
        step.score_earlier_rows(hidden_states, self._base_logits)
        # vLLM's own copy to the host is queued after these, and is waited for.
        self._pending = {
            req_id: (ids.to("cpu", non_blocking=True), values.to("cpu", non_blocking=True))
            for req_id, (ids, values) in step.scores.items()
        }
        return result

    @override
    def sample_tokens(self, *args: Any) -> Any:
        result = super().sample_tokens(*args)
        if self._orders and self._pending:
            changed_at = {
                req_id: self.findings.changed_at(order.adapter_id)
                for req_id, order in self._orders.items()
            }
            output = getattr(result, "output", result)  # KV checksums wrap it.
            adopt(output, _ScoredOutput).set_up_scores(self._pending, changed_at)
        return result

    def _base_logits(self, hidden_states: torch.Tensor) -> torch.Tensor:
        """vLLM maps only sampled rows to adapters. Other rows would get a neighbour's `lm_head`."""
        with contextlib.ExitStack() as stack:
            for module in self.model.modules() if self.lora_config else ():
                if type(module).__name__ == "LogitsProcessorWithLoRA":
                    stack.enter_context(_shadowed(module, "punica_wrapper", _NO_ADAPTERS))
            return self.model.compute_logits(hidden_states)


class _Step:
    def __init__(self, orders: dict[str, Order], batch: InputBatch, rows_per_request: int) -> None:
        self._batch, self._rows_per_request = batch, rows_per_request
        self._orders = {batch.req_ids.index(req_id): order for req_id, order in orders.items()}
        self.scores: Pending = {}

    def score_sampled_rows(self, logits: torch.Tensor) -> None:
        batch = self._batch
        for index, order in self._orders.items():
            if len(logits) == batch.num_reqs:
                own = logits[index : index + 1]
            else:
                # With drafts, only the device knows where a request's rows begin. A short one
                # reads on into its neighbour's, past any token that it sampled.
                offsets = torch.arange(self._rows_per_request, device=logits.device)
                own = logits[(batch.cu_num_logits[index] + offsets).clamp_(max=len(logits) - 1)]
            if order.token_ids is None:
                top = own.log_softmax(-1, dtype=torch.float32).topk(NUM_TOKENS_COMPARED)
                self.scores[batch.req_ids[index]] = top.indices, top.values
            else:
                ids = async_tensor_h2d(order.token_ids, logits.device, torch.int64)
                self.scores[batch.req_ids[index]] = ids, _score(own[:1], ids[-1:], order)

    def force_tokens(self, sampled_token_ids: torch.Tensor) -> None:
        for index, order in self._orders.items():
            if order.next_token is not None:
                sampled_token_ids[index, :1].fill_(order.next_token)

    def score_earlier_rows(
        self, hidden_states: torch.Tensor, to_logits: Callable[[torch.Tensor], torch.Tensor]
    ) -> None:
        """Those of a prefill, for which vLLM computes no logits."""
        for index, order in self._orders.items():
            req_id = self._batch.req_ids[index]
            if req_id in self.scores and order.token_ids is not None and len(order.token_ids) > 1:
                ids, last = self.scores[req_id]
                end = int(self._batch.query_start_loc_np[index + 1])
                states = hidden_states[end - len(ids) : end - 1]
                chunks = zip(states.split(ROWS_AT_ONCE), ids[:-1].split(ROWS_AT_ONCE), strict=True)
                earlier = [_score(to_logits(some), their_ids, order) for some, their_ids in chunks]
                self.scores[req_id] = ids, torch.cat([*earlier, last])


def _score(logits: torch.Tensor, token_ids: torch.Tensor, order: Order) -> torch.Tensor:
    scores = logits.float() / order.scale.temperature
    return (scores if order.scale.is_logits else scores.log_softmax(-1)).gather(-1, token_ids)


class _ScoredOutput(ReportingOutput):
    def set_up_scores(self, pending: Pending, changed_at: dict[str, float]) -> None:
        self._pending, self._changed_at = pending, changed_at

    @override
    def get_output(self) -> ModelRunnerOutput:
        output = super().get_output()
        scores = {
            # Copies, so that a long request does not hold on to pinned memory.
            req_id: Scores(ids.numpy().copy(), values.numpy().copy(), self._changed_at[req_id])
            for req_id, (ids, values) in self._pending.items()
        }
        output.num_nans_in_logits = {**(output.num_nans_in_logits or {}), SCORES: scores}
        return output


@contextlib.contextmanager
def _shadowed(owner: object, name: str, value: object) -> Iterator[None]:
    attributes = vars(owner)
    before = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(before)
