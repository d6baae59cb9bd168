"""Rehearses a request's way to the workers, where no step has a handler for one request's error."""

from __future__ import annotations

import copy
import pickle
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import msgspec
import numpy as np
from vllm.exceptions import VLLMValidationError
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.engine.core_client import InprocClient
from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder

from vllm_safe_sampler.engine.transport import has_worker_processes
from vllm_safe_sampler.frontend.admission.refusal import refusal
from vllm_safe_sampler.frontend.admission.size import PROMPT_FIELDS

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.engine.async_llm import AsyncLLM
    from vllm.v1.engine.llm_engine import LLMEngine

_NO_PROMPT = dict.fromkeys(PROMPT_FIELDS)


class Destination(NamedTuple):
    config: VllmConfig
    engine_process: bool

    @classmethod
    def of(cls, engine: LLMEngine | AsyncLLM) -> Destination:
        return cls(engine.vllm_config, not isinstance(engine.engine_core, InprocClient))

    @property
    def worker_processes(self) -> bool:
        return has_worker_processes(self.config)


def check(request: EngineCoreRequest, destination: Destination) -> None:
    """A request that stays in this process may hold any object, as in stock vLLM."""
    params = request.sampling_params
    if destination.engine_process and params is not None and params.extra_args:
        try:
            MsgpackEncoder().encode(params.extra_args)
        except Exception:  # If this is no cure, the rehearsal says so.
            params.extra_args = _without_numpy_scalars(params.extra_args)
    message = msgspec.structs.replace(request, **_NO_PROMPT)
    try:
        _rehearse(message, destination)
    except VLLMValidationError:
        raise
    except Exception as error:  # Encoders, `__post_init__` and `__reduce__` raise what they like.
        suspects = _fields_that_fail(message, destination)
        problem = f"is not valid, or cannot be sent to the engine ({type(error).__name__})"
        raise refusal(next(suspects, "request"), problem) from None


def _rehearse(message: EngineCoreRequest, destination: Destination) -> None:
    if destination.engine_process:
        # Decoding validates the parameters again. What decodes can be echoed, too.
        message = MsgpackDecoder(EngineCoreRequest).decode(MsgpackEncoder().encode(message))
    else:
        copy.copy(message.params).__post_init__()
    if destination.worker_processes:
        # An array in `extra_args` is decoded as a memoryview, which does not pickle.
        pickle.dumps(message.params)


def _fields_that_fail(struct: msgspec.Struct, destination: Destination) -> Iterator[str]:
    for field in msgspec.structs.fields(struct):
        value = getattr(struct, field.name)
        if field.name in ("sampling_params", "pooling_params") and value is not None:
            yield from _fields_that_fail(value, destination)
            continue
        try:
            if destination.engine_process:
                value = MsgpackDecoder(field.type).decode(MsgpackEncoder().encode(value))
            if destination.worker_processes:
                pickle.dumps(value)
        except Exception:
            yield field.name


def _without_numpy_scalars(value: object) -> object:
    """vLLM's encoder takes arrays, but not their elements."""
    if isinstance(value, dict):
        return {_without_numpy_scalars(k): _without_numpy_scalars(v) for k, v in value.items()}
    if isinstance(value, list | tuple):
        return tuple(map(_without_numpy_scalars, value))
    return value.item() if isinstance(value, np.generic) else value
