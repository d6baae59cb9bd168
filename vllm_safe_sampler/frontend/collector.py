"""Hands a failed request's good tokens to its reader, and then its error."""

from __future__ import annotations

from typing import TYPE_CHECKING

from typing_extensions import override
from vllm.v1.engine.async_llm import InputStreamError
from vllm.v1.engine.output_processor import RequestOutputCollector

from vllm_safe_sampler.frontend.errors import FaultError

if TYPE_CHECKING:
    from vllm.outputs import RequestOutput


class FailingCollector(RequestOutputCollector):
    """Stock lets an error replace the output that its reader has not yet taken."""

    output: RequestOutput | Exception | None

    def set_up(self, error: FaultError, final_only: bool) -> None:
        self._error, self._final_only = error, final_only
        # For this, `generate` aborts the request's other choices and raises what is inside.
        self._wrapped_error = InputStreamError(error)

    def wake_reader(self) -> None:
        """Call this once vLLM has put the request's last output, which with `n > 1` it may not."""
        if self.output is None:
            super().put(self._wrapped_error)

    @override
    def put(self, output: RequestOutput | Exception) -> None:
        if isinstance(output, Exception):
            super().put(output)
        elif self._final_only:  # This reader would take any output for the whole answer.
            self._error.output = output
        elif any(completion.token_ids or completion.text for completion in output.outputs):
            # Routes drop the text of an output that says "error", and raise without our message.
            output.finished = False
            for completion in output.outputs:
                if completion.finish_reason == "error":
                    completion.finish_reason = completion.stop_reason = None
            super().put(output)

    @override
    def get_nowait(self) -> RequestOutput | None:
        """The reader tries this before it waits."""
        if self.output is None:
            raise self._wrapped_error
        return super().get_nowait()
