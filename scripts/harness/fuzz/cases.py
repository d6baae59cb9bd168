"""Seeded cases: a healthy request with one to three fields set to awkward values."""

import dataclasses
import enum
import math
import random
import typing
from dataclasses import dataclass

import msgspec
import numpy as np
import torch

from scripts.harness.tiny import EOS, VOCAB_SIZE

PROMPT, PROMPT_IDS = "Hello", [40, 69, 76, 76, 79]


def nested(depth):
    value = 1
    for _ in range(depth):
        value = {"a": value}
    return value


INTEGERS = [0, 1, 2, 3, 5, -1, -2, VOCAB_SIZE - 1, VOCAB_SIZE, 2**31 - 1, 2**31, 2.0, True]
INTEGERS += [2**63 - 1, 2**63, -(2**63), 2**64, 10**30]
FLOATS = [0.0, 0.3, 0.9, 1.0, 1.5, 2, -1.0, 1e-6, 1e-40, 1e-50, 1e20, 1e39]
FLOATS += [math.nan, math.inf, -math.inf]
# No text is a URL or a path, so nothing can be fetched.
TEXTS = ["", "a", " ", "yes", "7", "\0", "\ud800", "é" * 300, "{", "[0-9]{2}"]
TOKEN_LISTS = [[], [EOS], [5], [5, 5, 9], [-1], [VOCAB_SIZE], [2**63], [5.0], [1.5]]
TOKEN_LISTS += [list(range(1, count + 1)) for count in (127, 128, 1024, 1025)]
OBJECTS = [{}, {"a": 1}, {"a": 2**64}, {"a": math.nan}, {"\ud800": 1}, {"a": ["\ud800"]}]
OBJECTS += [nested(depth) for depth in (20, 300, 600)]
OBJECTS += [{"kv_transfer_params": "x"}, {"ec_transfer_params": 1}, {"kv_cache_report_mode": [1]}]
OBJECTS += [{"do_remote_prefill": True, "remote_prefill_cached_tokens": -(2**40)}]
BY_TYPE = {
    bool: [True, False, True, False, 0, 1],
    int: INTEGERS,
    float: FLOATS,
    str: TEXTS,
    list[int]: TOKEN_LISTS,
    list[str]: [[], ["a"], ["a", "bc"], [""], [" "], ["\ud800"], ["x" * 2000], ["a"] * 200],
    list[list[int]]: [[], [[]], [[5]], [[5], [6, 7], [], [-1]], [[5]] * 4, [[VOCAB_SIZE]] * 4],
    dict: OBJECTS,
}
ANYTHING = [None, 0, 1, -1, 2.5, "a", True, [], [1], {}, {"a": 1}]
# What only a Python caller can pass.
PYTHON_VALUES = {
    bool: [np.True_, np.False_, None, 2],
    int: [np.int64(2), np.uint8(3), np.uint64(2**64 - 1), np.float64(2), torch.tensor(2)],
    float: [np.float64(0.7), np.float32(0.5), np.float16(1), np.int64(1), torch.tensor(0.5)],
    list[int]: [(5, 9), {5, 9}, np.array([5, 9]), [np.int64(5)], range(5, 9), torch.tensor([5, 9])],
    dict: [{"a": np.float32(1)}, {"a": np.ones(3)}, {"a": lambda: 0}, {1: 2}, {"a": {1, 2}}],
}
# Values that a field's type does not suggest.
BY_NAME = {
    "n": [0, 1, 2, 2, 3, -1, 2.0, True, 10**5, 2**63],
    "logit_bias": [
        *({5: bias} for bias in FLOATS),
        *({token: 1.0} for token in (-1, VOCAB_SIZE, 2**63, "5", "a")),
        *(dict.fromkeys(range(count), 0.5) for count in (1024, 1025)),
        {5: 1e20, 9: 1e30},
    ],
    "structured_outputs": [
        *({"regex": text} for text in TEXTS),
        *({kind: "{"} for kind in ("json", "grammar", "structural_tag")),
        {"choice": ["yes", "no"]},
        {"choice": ["\ud800"]},
        {"json_object": True},
        {"json": {"type": "integer"}},
        {"json": {"type": "integer", "maximum": 2**64}},
        {"json": nested(300)},
    ],
    "response_format": [
        {"type": "text"},
        {"type": "json_object"},
        {"type": "json_schema", "json_schema": {"name": "a", "schema": {"type": "integer"}}},
    ],
    "repetition_detection": [
        {"max_pattern_size": size, "min_count": count} for size in (0, 1, 2**64) for count in (0, 2)
    ],
    "stream_options": [{"include_usage": True}, {"continuous_usage_stats": True}],
    "tools": [[{"type": "function", "function": {"name": "f", "parameters": nested(20)}}]],
}


@dataclass(frozen=True)
class Case:
    route: str
    healthy: dict
    changes: dict
    # Offline, fields can be set after construction, and `skip_clone` spares them a second check.
    set_afterwards: bool = False

    def __str__(self):
        changes = ", ".join(f"{name}={value!a:.70}" for name, value in self.changes.items())
        return f"{self.route} {changes}{' (set afterwards)' * self.set_afterwards} {self.healthy}"


def offline_cases(count, seed):
    rng = random.Random(seed)
    fields = sampling_fields() | {"priority": int, "cache_salt": str, "trace_headers": dict}
    cases = []
    for changes in _changes(rng, fields, count, PYTHON_VALUES):
        healthy = {**_sampling(rng), "max_tokens": 2, "skip_clone": rng.random() < 0.5}
        cases.append(Case("offline", healthy, changes, set_afterwards=rng.random() < 0.5))
    return cases


def http_cases(count, seed):
    rng = random.Random(seed)
    routes = http_routes()
    total = sum(len(fields) for _, fields in routes.values())
    cases = []
    for route, (body, fields) in routes.items():
        for changes in _changes(rng, fields, math.ceil(count * len(fields) / total), {}):
            healthy = {"model": "tiny", **body}
            prefix = "sampling_params." if "sampling_params.seed" in fields else ""
            sampling = _sampling(rng) if f"{prefix}seed" in fields else {"temperature": 0}
            healthy |= {prefix + name: value for name, value in sampling.items()}
            if "stream" in fields and rng.random() < 0.25:
                healthy["stream"] = True
            if "use_beam_search" in fields and rng.random() < 0.1:
                healthy["use_beam_search"] = True
            cases.append(Case(route, healthy, changes))
    rng.shuffle(cases)
    return cases[:count]


def sampling_fields():
    from vllm import SamplingParams

    return {field.name: field.type for field in msgspec.structs.fields(SamplingParams)}


def http_routes():
    """Each route's smallest body, and the type of each of its fields."""
    from vllm.entrypoints.anthropic.protocol import AnthropicMessagesRequest
    from vllm.entrypoints.openai.chat_completion import protocol as chat
    from vllm.entrypoints.openai.completion.protocol import CompletionRequest
    from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
    from vllm.entrypoints.scale_out.token_in_token_out.protocol import GenerateRequest

    def fields(model):
        return {name: field.annotation for name, field in model.model_fields.items()}

    messages = [{"role": "user", "content": PROMPT}]
    conversation = {"messages": messages, "max_tokens": 2}
    inner = {f"sampling_params.{name}": kind for name, kind in sampling_fields().items()}
    return {
        "/v1/completions": ({"prompt": PROMPT, "max_tokens": 2}, fields(CompletionRequest)),
        "/v1/chat/completions": (conversation, fields(chat.ChatCompletionRequest)),
        "/v1/chat/completions/batch": (
            {**conversation, "messages": [messages]},
            fields(chat.BatchChatCompletionRequest),
        ),
        "/v1/responses": ({"input": PROMPT, "max_output_tokens": 2}, fields(ResponsesRequest)),
        "/v1/messages": (conversation, fields(AnthropicMessagesRequest)),
        "/inference/v1/generate": (
            {"token_ids": PROMPT_IDS, "sampling_params.max_tokens": 2},
            fields(GenerateRequest) | inner,
        ),
    }


def _sampling(rng):
    return {"temperature": rng.choice([0, 0.8]), "seed": rng.randrange(100)}


def _changes(rng, fields, count, more_values):
    """Fields take turns to lead a case, so that a short run reaches as many as it can."""
    names = rng.sample(list(fields), len(fields))
    for index in range(count):
        chosen = [names[index % len(names)], *rng.sample(names, rng.choice([0, 0, 1, 2]))]
        yield {name: _value(rng, name, fields[name], more_values) for name in chosen}


def _value(rng, name, annotation, more_values):
    values = BY_NAME.get(name.rpartition(".")[2]) or [
        *_values_of(annotation, BY_TYPE),
        *_values_of(annotation, more_values),
    ]
    return rng.choice(values if values and rng.random() < 0.92 else ANYTHING)


def _values_of(annotation, by_type):
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Literal:
        return list(arguments)
    if isinstance(annotation, enum.EnumType):
        return [member.value for member in annotation]
    if origin is typing.Annotated:
        return _values_of(arguments[0], by_type)
    if annotation is np.ndarray:
        return by_type.get(list[list[int]], [])
    if origin in (list, set, frozenset):
        items = arguments[0]
        items = items.__origin__ if typing.get_origin(items) is typing.Annotated else items
        return by_type.get(list[items], [])
    if origin is dict or dataclasses.is_dataclass(annotation):
        return by_type.get(dict, [])
    if arguments:  # A union.
        return [value for argument in arguments for value in _values_of(argument, by_type)]
    return by_type.get(annotation, [])
