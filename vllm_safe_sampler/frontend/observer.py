"""Policy `observe`: counts the engine's tallies, and logs the requests that would be refused."""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING, Any

from typing_extensions import override
from vllm.v1.engine.output_processor import OutputProcessor

from vllm_safe_sampler.attach.seams import logger
from vllm_safe_sampler.contract.reports import Tally
from vllm_safe_sampler.frontend import admission
from vllm_safe_sampler.frontend.metrics import Metrics

if TYPE_CHECKING:
    from vllm.v1.engine import EngineCoreOutput, EngineCoreRequest
    from vllm.v1.engine.output_processor import OutputProcessorOutput


class ObservingOutputProcessor(OutputProcessor):
    def set_up(self) -> None:
        self.metrics = Metrics()
        self.destination: admission.transport.Destination | None = None
        self._logged_parameters: set[str | None] = set()

    @override
    def add_request(self, request: EngineCoreRequest, *args: Any, **kwargs: Any) -> None:
        if self.destination is not None and request.sampling_params is not None:
            twin = copy.copy(request)  # Admission converts fields in place.
            try:
                twin.sampling_params = copy.copy(admission.prepare(request.sampling_params))
                admission.admit(twin, self.destination)
            except Exception as error:
                self._log_refusal(error)
        super().add_request(request, *args, **kwargs)

    @override
    def process_outputs(
        self, engine_core_outputs: list[EngineCoreOutput], *args: Any, **kwargs: Any
    ) -> OutputProcessorOutput:
        for output in [output for output in engine_core_outputs if output.num_nans_in_logits]:
            self._count(output)
        return super().process_outputs(engine_core_outputs, *args, **kwargs)

    def _count(self, output: EngineCoreOutput) -> None:
        if (state := self.request_states.get(output.request_id)) is None:  # Aborted.
            return
        tally, before = Tally.unpack(output.num_nans_in_logits), vars(state).get("tally", Tally())
        state.tally = tally
        self.metrics.count_news(tally, before)
        if tally.error and not before.error:
            self.metrics.count(tally.error, tally.engine_rank)
        output.num_nans_in_logits = tally.dead + tally.damaged  # For vLLM's corrupted requests.

    def _log_refusal(self, error: Exception) -> None:
        """Once for each parameter, since a client can cause these at will."""
        if (parameter := getattr(error, "parameter", None)) not in self._logged_parameters:
            self._logged_parameters.add(parameter)
            logger.warning("safe sampler: a request would be refused: %s", error)
