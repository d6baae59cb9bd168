"""A request whose parameters raise on a worker ends alone, and the engine lives."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch
from typing_extensions import override
from vllm.sampling_params import SamplingParams
from vllm.v1.worker.gpu.buffer_utils import StagedWriteTensor
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from vllm_safe_sampler.contract import messages
from vllm_safe_sampler.worker.parameters import require_usable
from vllm_safe_sampler.worker.waiting import allowed_to_wait

if TYPE_CHECKING:
    from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput

_HARMLESS = SamplingParams(temperature=0, max_tokens=1)
# vLLM's tables are at most this many attributes away from the runner.
_TABLE_DEPTH = 4
_NO_TABLES = torch.nn.Module, torch.Tensor, type, ModuleType


class ContainingRunner(GPUModelRunner):
    """The scheduler has planned the step, so a refused request runs it with harmless parameters."""

    def set_up_intake(self, only_observes: bool) -> None:
        self._only_observes = only_observes
        self.refusals: dict[str, str] = {}  # This step's messages, by request id.
        self._vocab_size = self.model_config.get_vocab_size()

    @override
    def add_requests(self, scheduler_output: SchedulerOutput) -> None:
        if self._only_observes:
            return self._add(scheduler_output)
        self.refusals = {}
        try:
            return self._take_on(scheduler_output)
        except Exception:
            self._discard_staged_writes()
        # Adding a request again replaces its state, as for a new chunk of streaming input.
        requests = [
            self._usable(scheduler_output, new) for new in scheduler_output.scheduled_new_reqs
        ]
        self._take_on(_replaced(scheduler_output, scheduled_new_reqs=requests))

    def _take_on(self, step: SchedulerOutput) -> None:
        for new in step.scheduled_new_reqs:
            require_usable(new.sampling_params, self._vocab_size)
        self._add(step)

    def _add(self, step: SchedulerOutput) -> None:
        super().add_requests(step)
        if step.scheduled_new_reqs and self.sampler is not None:
            slots = self.req_states.req_id_to_index
            self.sampler.note_requests(
                {slots[new.req_id]: new.sampling_params for new in step.scheduled_new_reqs}
            )

    def _usable(self, step: SchedulerOutput, new: NewRequestData) -> NewRequestData:
        """Finds the parameter at fault by making one after another harmless."""
        params = new.sampling_params
        if (error := self._rehearse(step, new)) is None:
            return new
        for name in params.__struct_fields__:
            if getattr(params, name) is not (harmless := getattr(_HARMLESS, name)):
                params = _replaced(params, **{name: harmless})
                if self._rehearse(step, _replaced(new, sampling_params=params)) is None:
                    self.refusals[new.req_id] = messages.invalid_parameters(_public(name), error)
                    return _replaced(new, sampling_params=_HARMLESS)
        raise error  # No parameter is to blame, so the worker itself is broken.

    def _rehearse(self, step: SchedulerOutput, new: NewRequestData) -> Exception | None:
        try:
            self._take_on(_replaced(step, scheduled_new_reqs=[new]))
        except Exception as error:
            return error
        finally:
            self._discard_staged_writes()
        return None

    def _discard_staged_writes(self) -> None:
        """A write that raised halfway would shift the later ones into other requests' rows."""
        for table in _staged_tables(self, _TABLE_DEPTH):
            table.clear_staged_writes()
        # This empties the samplers' own lists of new requests.
        if self.sampler is not None:
            self.sampler.apply_staged_writes()
        # vLLM takes turns with a few host buffers, which queued kernels may still have to read.
        if self.device.type != "cpu":
            with allowed_to_wait():
                torch.accelerator.synchronize()


def _staged_tables(owner: object, depth: int) -> Iterator[StagedWriteTensor]:
    if isinstance(owner, StagedWriteTensor):
        yield owner
    elif depth and not isinstance(owner, _NO_TABLES):
        parts = owner if isinstance(owner, list) else getattr(owner, "__dict__", {}).values()
        for part in parts:
            yield from _staged_tables(part, depth - 1)


def _replaced(original: Any, **fields: Any) -> Any:
    """A copy, since an engine in this process shares its objects with the worker."""
    changed = copy.copy(original)
    for name, value in fields.items():
        setattr(changed, name, value)
    return changed


def _public(field: str) -> str:
    """vLLM derives two private fields from what the user gave."""
    derived = {"_all_stop_token_ids": "stop_token_ids", "_bad_words_token_ids": "bad_words"}
    return derived.get(field, field)
