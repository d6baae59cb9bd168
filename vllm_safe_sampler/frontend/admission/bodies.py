"""Answers 400 where one of vLLM's own validators trips over a field of the wrong type."""

import bisect
import contextlib
import copy
from collections.abc import Callable

from fastapi import FastAPI, Request, Response
from vllm.exceptions import VLLMError

from vllm_safe_sampler.frontend.admission.refusal import refusal

# vLLM's validators read a body before pydantic has checked it. It has a 400 for their other errors.
_TRIPS = (AttributeError, LookupError)


def add_handlers(app: FastAPI) -> None:
    for error_type in _TRIPS:
        app.add_exception_handler(error_type, _blame_a_field)


async def _blame_a_field(request: Request, error: Exception) -> Response:
    if (model := getattr(request.scope.get("route"), "body_field", None)) is not None:
        with contextlib.suppress(ValueError, RuntimeError):  # A form, or no body.
            if name := _field_that_trips(model.validate, await request.json()):
                answer = request.app.exception_handlers[VLLMError]
                return await answer(request, refusal(name, "has the wrong type"))
    raise error


def _field_that_trips(validate: Callable[[object], object], body: object) -> str | None:
    def trips(fields: object) -> bool:
        try:
            validate(copy.copy(fields))
        except Exception as error:
            return isinstance(error, _TRIPS)
        return False

    if not isinstance(body, dict) or not trips(body):
        return None
    # The first field that it trips with, by bisection: a body may have very many.
    fields = list(body.items())
    sizes = range(1, len(fields) + 1)
    return fields[bisect.bisect_left(sizes, True, key=lambda n: trips(dict(fields[:n])))][0]
