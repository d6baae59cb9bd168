"""Judges a pooling model's outputs on their device, and reports those that are not finite."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch
from typing_extensions import override
from vllm.v1.pool.late_interaction_runner import LateInteractionRunner
from vllm.v1.worker.gpu.async_utils import AsyncPoolingOutput

from vllm_safe_sampler.attach.seams import adopt
from vllm_safe_sampler.contract.reports import StepReport
from vllm_safe_sampler.contract.verdict import Verdict
from vllm_safe_sampler.worker.updates import ScanningRunner

if TYPE_CHECKING:
    from vllm.pooling_params import PoolingParams
    from vllm.v1.outputs import ModelRunnerOutput, PoolerOutput


def are_finite(outputs: torch.Tensor | list[torch.Tensor]) -> torch.Tensor:
    """One flag for each output. A sum is finite only if all its terms are, and takes one read."""
    if isinstance(outputs, torch.Tensor):
        return outputs.reshape(len(outputs), -1).sum(dim=1, dtype=torch.float32).isfinite()
    return torch.stack([output.sum(dtype=torch.float32) for output in outputs]).isfinite()


class SafePoolingRunner(ScanningRunner):
    def set_up(self, rank: int) -> None:
        self.set_up_scans(rank)
        self._protect_pooling()

    @override
    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        self._protect_pooling()

    @override
    def pool(self) -> Any:
        result = super().pool()
        output = getattr(result, "output", result)  # KV checksums wrap it.
        if isinstance(output, AsyncPoolingOutput):
            judge = self.pooling_runner.late_interaction_runner
            adopt(output, _ReportingOutput).set_up(judge.judged_ids, judge.is_finite)
        return result

    def _protect_pooling(self) -> None:
        if self.pooling_runner is not None:  # An early pipeline stage has none.
            adopt(self.pooling_runner.late_interaction_runner, _Judge).set_up()


class _Judge(LateInteractionRunner):
    """Every output passes here, before late interaction keeps a query's and scores a document's."""

    def set_up(self) -> None:
        self.judged_ids: list[str] = []
        self.is_finite = torch.empty(0, dtype=torch.bool)
        self._queries: dict[str, tuple[str, torch.Tensor]] = {}  # By request: key, and its flag.

    @override
    def postprocess_pooler_output(
        self,
        raw_pooler_output: PoolerOutput,
        pooling_params: list[PoolingParams],
        req_ids: list[str],
        finished_mask: list[bool],
    ) -> PoolerOutput:
        self._judge(raw_pooler_output, req_ids, finished_mask)
        self._note_queries(dict(zip(req_ids, pooling_params, strict=True)))
        # vLLM drops a query as it scores its last document, whose retry would then kill the
        # engine. With one more use, it stays until that document's request has finished.
        documents = {
            req_id: self._doc_query_keys[req_id]
            for req_id in self.judged_ids
            if self._doc_query_keys.get(req_id) in self._query_uses
        }
        for query in documents.values():
            self._query_uses[query] += 1
        outputs = super().postprocess_pooler_output(
            raw_pooler_output, pooling_params, req_ids, finished_mask
        )
        self._doc_query_keys.update(documents)
        return outputs

    @override
    def on_requests_finished(self, finished_req_ids: Iterable[str]) -> None:
        """No document follows a query that failed, so nothing else would free it."""
        super().on_requests_finished(finished_req_ids)
        for req_id in self._queries.keys() & finished_req_ids:
            key, is_finite = self._queries.pop(req_id)
            if not is_finite:
                self._query_uses.pop(key, None)
                self._query_cache.pop(key, None)

    def _note_queries(self, params: dict[str, PoolingParams]) -> None:
        for index, req_id in enumerate(self.judged_ids):
            late = params[req_id].late_interaction_params
            if late is not None and req_id not in self._doc_query_keys:
                self._queries[req_id] = late.query_key, self.is_finite[index]

    def _judge(self, outputs: PoolerOutput, req_ids: list[str], finished: list[bool]) -> None:
        self.judged_ids = list(req_ids)
        if not (isinstance(outputs, torch.Tensor) and all(finished)):
            done = [i for i, output in enumerate(outputs) if finished[i] and output is not None]
            self.judged_ids, outputs = [req_ids[i] for i in done], [outputs[i] for i in done]
        if self.judged_ids:
            # vLLM's own output copy is queued after this one, and is waited for.
            self.is_finite = are_finite(outputs).to("cpu", non_blocking=True)


class _ReportingOutput(AsyncPoolingOutput):
    def set_up(self, req_ids: list[str], is_finite: torch.Tensor) -> None:
        self._judged_ids, self._is_finite = req_ids, is_finite

    @override
    def get_output(self) -> ModelRunnerOutput:
        output = super().get_output()
        if self._judged_ids and not all(flags := self._is_finite.tolist()):
            output.num_nans_in_logits = {
                req_id: StepReport([Verdict.DEAD])
                for req_id, is_finite in zip(self._judged_ids, flags, strict=True)
                if not is_finite
            }
        return output
