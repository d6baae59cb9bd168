"""The limit on nesting and size. vLLM copies, encodes and pickles parameters recursively."""

import dataclasses
from collections.abc import Collection, Iterator

import msgspec

from vllm_safe_sampler.frontend.admission.refusal import refusal

# vLLM allows a schema 80 levels. Pickling for a worker overflows the stack at about 500.
MAX_DEPTH = 100
MAX_BYTES = 128 << 20
BYTES_PER_VALUE = 8

# The prompt has vLLM's own limits, and is too large to read twice.
PROMPT_FIELDS = ("prompt_token_ids", "prompt_embeds", "prompt_is_token_ids", "mm_features")
_PARAMS_FIELDS = ("sampling_params", "pooling_params")
_SCALARS = frozenset({int, float, bool, type(None)})


def check(struct: msgspec.Struct, copies: int = 1) -> None:
    """`copies` is how often vLLM will send it: once for each of `n` choices."""
    sizes = {name: _size(name, value, 1, {}) for name, value in parameters(struct)}
    if sum(sizes.values()) * copies > MAX_BYTES:
        raise _too_large(max(sizes, key=sizes.__getitem__))


def parameters(struct: msgspec.Struct) -> Iterator[tuple[str, object]]:
    """The fields that may hold more than a number, under the names that a caller knows."""
    for name, value in zip(struct.__struct_fields__, msgspec.structs.astuple(struct), strict=True):
        if type(value) in _SCALARS or name in PROMPT_FIELDS:
            continue
        if name in _PARAMS_FIELDS:
            yield from parameters(value)
        elif name == "extra_args" and value:
            # HTTP routes move these two from the body into `extra_args`.
            rest = dict(value)
            for moved in "kv_transfer_params", "ec_transfer_params":
                yield moved, rest.pop(moved, None)
            yield name, rest
        else:
            yield name, value


def _size(name: str, value: object, depth: int, known: dict[tuple[int, int], int]) -> int:
    """A part that is held twice is sent twice, but measured once."""
    if isinstance(value, str | bytes):
        return len(value)
    if not (parts := _parts(value)):
        return 0
    if depth > MAX_DEPTH:
        raise refusal(name, f"may nest at most {MAX_DEPTH} levels deep")
    if (key := (id(value), depth)) not in known:
        total = BYTES_PER_VALUE * len(parts)
        if total <= MAX_BYTES and not _SCALARS.issuperset(map(type, parts)):
            total += sum(_size(name, part, depth + 1, known) for part in parts)
        if total > MAX_BYTES:
            raise _too_large(name)
        known[key] = total
    return known[key]


def _parts(value: object) -> Collection[object]:
    if isinstance(value, list | tuple | set | frozenset):
        return value
    if isinstance(value, dict):
        return [*value, *value.values()]
    if isinstance(value, msgspec.Struct):
        return msgspec.structs.astuple(value)
    if dataclasses.is_dataclass(value):
        return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    return ()


def _too_large(name: str) -> Exception:
    limit = f"{MAX_BYTES >> 20} MiB of parameters, counted once for each of its n choices"
    return refusal(name, f"is too large: a request may have at most {limit}")
