"""Gives each field its declared type, by the rules that pydantic applies to an HTTP body.

msgspec checks no type on construction. An engine in this process would use any value as it is,
and an engine process stops reading requests at the first that it cannot decode.
"""

import copy
import functools
import numbers
import os
import typing
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple, TypeVar

import msgspec
import pydantic

from vllm_safe_sampler.frontend.admission.refusal import refusal

StructT = TypeVar("StructT", bound=msgspec.Struct)

_CONFIG = pydantic.ConfigDict(arbitrary_types_allowed=True, coerce_numbers_to_str=True)
# Where vLLM takes more than it declares.
_ACCEPTED_TYPES: dict[str, Any] = {
    "prompt_token_ids": list[int] | None,  # Declared as the array that it is sent as.
    "prompt_logprob_token_ids": Any,  # vLLM checks a list or an array, and converts it.
    "mm_features": Any,  # Made by vLLM.
    "priority": Annotated[int | float, pydantic.Field(union_mode="left_to_right")],
}


class _Field(NamedTuple):
    name: str
    default: object
    validate: Callable[[object], Any]
    struct: type | None


def converted(struct: StructT, declared: type[msgspec.Struct]) -> StructT:
    struct = copy.copy(struct)
    convert(struct, declared)
    return struct


def convert(struct: msgspec.Struct, declared: type[msgspec.Struct]) -> None:
    """Replaces the fields of `struct`, and changes nothing that they held."""
    for field, value in zip(_fields(declared), msgspec.structs.astuple(struct), strict=False):
        if value is field.default:
            continue
        try:
            value = field.validate(value)
        except pydantic.ValidationError:
            value = _second_reading(field, value)
        if field.struct and value is not None:
            value = converted(value, field.struct)
        setattr(struct, field.name, value)


def _second_reading(field: _Field, value: object) -> object:
    """What pydantic refuses, but an engine in this process understands."""
    if isinstance(field.default, bool) and (value is None or isinstance(value, numbers.Real)):
        return bool(value)
    if value is None and field.default is not msgspec.NODEFAULT:
        return field.default
    try:
        return field.validate(os.fspath(value) if isinstance(value, os.PathLike) else value)
    except pydantic.ValidationError as error:
        problem = error.errors()[0]["msg"]
        raise refusal(field.name, f"has the wrong type. {problem}") from None


@functools.cache
def _fields(declared: type[msgspec.Struct]) -> list[_Field]:
    fields = []
    for field in msgspec.structs.fields(declared):
        accepted = _ACCEPTED_TYPES.get(field.name, field.type)
        structs = (it for it in typing.get_args(accepted) if isinstance(it, msgspec.StructMeta))
        if struct := next(structs, None):
            # Its fields are converted one by one. pydantic would let a dict stand in for it.
            accepted = pydantic.InstanceOf[struct] | None  # type: ignore[misc, valid-type]
        validate = pydantic.TypeAdapter(accepted, config=_CONFIG).validator.validate_python
        fields.append(_Field(field.name, field.default, validate, struct))
    return fields
