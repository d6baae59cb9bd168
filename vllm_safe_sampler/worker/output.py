"""Turns a step's verdicts, once they are on the host, into reports for the engine."""

from collections import defaultdict
from collections.abc import Callable

import numpy as np
from typing_extensions import override
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.worker.gpu.async_utils import AsyncOutput

from vllm_safe_sampler.contract.reports import StepReport
from vllm_safe_sampler.contract.verdict import Verdict
from vllm_safe_sampler.worker.prompt_logprobs import PromptVerdicts
from vllm_safe_sampler.worker.speculation import BITS_PER_VERDICT


class ReportingOutput(AsyncOutput):
    """Sends a `StepReport` for each faulty request, and on a healthy step nothing at all."""

    num_nans: np.ndarray | None
    prompt_verdicts: list[PromptVerdicts]
    new_report: Callable[[], StepReport]

    @override
    def get_output(self) -> ModelRunnerOutput:
        # Left in place, it would become a dict with an entry for every request.
        verdicts, self.num_nans = self.num_nans, None
        output = super().get_output()
        if verdicts is not None and (self.prompt_verdicts or np.count_nonzero(verdicts)):
            output.num_nans_in_logits = self._reports(output, verdicts) or None
        return output

    def _reports(self, output: ModelRunnerOutput, verdicts: np.ndarray) -> dict[str, StepReport]:
        reports: dict[str, StepReport] = defaultdict(self.new_report)
        if verdicts.ndim == 1:
            shifts = BITS_PER_VERDICT * np.arange(self.sampled_token_ids.shape[1])
            verdicts = (verdicts[:, None] >> shifts) % (1 << BITS_PER_VERDICT)
        for index in np.flatnonzero(verdicts.any(axis=1)):
            used = verdicts[index, : len(output.sampled_token_ids[index])]
            if used.any():
                reports[output.req_ids[index]].tokens = [Verdict(it) for it in used]
        for step in self.prompt_verdicts:
            for req_id, faults in step.faults():
                reports[req_id].prompt |= faults
        return dict(reports)
