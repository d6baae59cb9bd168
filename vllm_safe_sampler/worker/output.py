"""Turns a step's verdicts, once they are on the host, into reports for the engine."""

from __future__ import annotations

from collections import defaultdict
from typing import TYPE_CHECKING

import numpy as np
from typing_extensions import override
from vllm.v1.worker.gpu.async_utils import AsyncOutput

from vllm_safe_sampler.contract.reports import StepReport
from vllm_safe_sampler.contract.verdict import Verdict
from vllm_safe_sampler.worker.prompt_logprobs import PromptVerdicts

if TYPE_CHECKING:
    from vllm.v1.outputs import ModelRunnerOutput

# Batch-sharded sampling sums a request's rows into one int32, so each row gets its own bits.
BITS_PER_VERDICT = 2


class ReportingOutput(AsyncOutput):
    """Sends a `StepReport` for each faulty request, and on a healthy step nothing at all."""

    num_nans: np.ndarray | None

    def set_up(
        self,
        prompt_verdicts: list[PromptVerdicts],
        refusals: dict[str, str],
        weights_discarded: bool,
        only_observes: bool,
    ) -> None:
        self._prompt_verdicts, self._refusals = prompt_verdicts, refusals
        self._weights_discarded, self._only_observes = weights_discarded, only_observes

    @override
    def get_output(self) -> ModelRunnerOutput:
        # Left in place, it would become a dict with an entry for every request.
        verdicts, self.num_nans = self.num_nans, None
        self.copy_event.synchronize()
        if verdicts is None or not (
            self._prompt_verdicts or self._refusals or np.count_nonzero(verdicts)
        ):
            return super().get_output()
        reports = self._reports(verdicts)
        if self.pending_aux_output is not None and not self._only_observes:
            self._distrust_routing(reports)
        output = super().get_output()
        output.num_nans_in_logits = reports or None
        return output

    def _reports(self, verdicts: np.ndarray) -> dict[str, StepReport]:
        reports: dict[str, StepReport] = defaultdict(
            lambda: StepReport(weights_discarded=self._weights_discarded)
        )
        if verdicts.ndim == 1:
            shifts = BITS_PER_VERDICT * np.arange(self.sampled_token_ids.shape[1])
            verdicts = (verdicts[:, None] >> shifts) % (1 << BITS_PER_VERDICT)
        for index in np.flatnonzero(verdicts.any(axis=1)):
            num_used = self.num_sampled_tokens_np[index]
            # An unfinished prefill samples no token, but its routing is used.
            if self.pending_aux_output is not None and verdicts[index, 0] == Verdict.DEAD:
                num_used = max(num_used, 1)
            if (used := verdicts[index, :num_used]).any():
                req_id = self.model_runner_output.req_ids[index]
                reports[req_id].tokens = [Verdict(verdict) for verdict in used]
        for step in self._prompt_verdicts:
            for req_id, faults in step.faults():
                reports[req_id].prompt |= faults
        for req_id, message in self._refusals.items():
            reports[req_id].refusal = message
        return dict(reports)

    def _distrust_routing(self, reports: dict[str, StepReport]) -> None:
        from vllm_safe_sampler.worker import routed_experts

        good_rows = {
            req_id: report.tokens.index(Verdict.DEAD)
            for req_id, report in reports.items()
            if Verdict.DEAD in report.tokens
        }
        if good_rows:
            routed_experts.distrust(self.pending_aux_output, good_rows)
