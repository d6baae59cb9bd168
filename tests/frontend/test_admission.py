"""Admission of requests as vLLM would send them, without an engine."""

import os
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from vllm import EngineArgs, PoolingParams, SamplingParams
from vllm.exceptions import VLLMValidationError
from vllm.lora.request import LoRARequest
from vllm.v1.engine import EngineCoreRequest

from scripts.harness.fuzz.cases import nested
from vllm_safe_sampler.frontend import admission
from vllm_safe_sampler.frontend.admission.size import BYTES_PER_VALUE, MAX_BYTES, MAX_DEPTH
from vllm_safe_sampler.frontend.admission.transport import Destination


@pytest.fixture(scope="module")
def destinations(tiny_llama):
    # vLLM's CPU platform writes variables that would leak into later servers.
    with mock.patch.dict(os.environ, VLLM_ENABLE_V1_MULTIPROCESSING="0"):
        local, remote = (
            EngineArgs(tiny_llama.path, distributed_executor_backend=name).create_engine_config()
            for name in ("uni", "mp")
        )
    return {
        "no process": Destination(local, engine_process=False),
        "engine": Destination(local, engine_process=True),
        "workers": Destination(remote, engine_process=False),
        "both": Destination(remote, engine_process=True),
    }


def request_with(params, **fields):
    kind = "sampling_params" if isinstance(params, SamplingParams) else "pooling_params"
    unset = ("mm_features", "sampling_params", "pooling_params", "lora_request", "cache_salt")
    required = {"request_id": "id", "prompt_token_ids": [5], "arrival_time": 0.0}
    fields = {**dict.fromkeys(unset), "data_parallel_rank": None, **required, **fields}
    return EngineCoreRequest(**fields | {kind: params})


def refused_parameter(function, *args):
    try:
        function(*args)
    except VLLMValidationError as error:
        return error.parameter
    return None


@pytest.mark.parametrize(
    ("value", "refused_by"),
    [
        (np.float32(1), set()),
        (np.ones(3), {"both"}),
        (Path("a"), {"engine", "both"}),
        ("\ud800", {"engine", "both"}),
        (lambda: None, {"engine", "workers", "both"}),
    ],
    ids=["scalar", "array", "object", "surrogate", "function"],
)
def test_a_value_is_refused_only_where_it_cannot_go(destinations, value, refused_by):
    for name, destination in destinations.items():
        request = request_with(SamplingParams(extra_args={"a": value}))
        blamed = refused_parameter(admission.admit, request, destination)
        assert blamed == ("extra_args" if name in refused_by else None), name


@pytest.mark.parametrize(
    ("name", "params", "fields"),
    [
        ("request_id", {}, {"request_id": "\ud800"}),
        ("trace_headers", {}, {"trace_headers": {"traceparent": None}}),
        ("cache_salt", {}, {"cache_salt": ["secret"]}),
        ("prompt_token_ids", {}, {"prompt_token_ids": [1.5]}),
        ("lora_int_id", {}, {"lora_request": LoRARequest("a", 2**31, "path")}),
        ("stop", {"stop": "secret\ud800"}, {}),
        ("kv_transfer_params", {"extra_args": {"kv_transfer_params": "secret"}}, {}),
        ("kv_transfer_params", {"extra_args": {"kv_transfer_params": {1: 2}}}, {}),
    ],
)
def test_any_field_is_named_and_its_value_is_not_quoted(destinations, name, params, fields):
    with pytest.raises(VLLMValidationError) as caught:
        admission.admit(request_with(SamplingParams(**params), **fields), destinations["both"])
    assert caught.value.parameter == name
    assert "secret" not in str(caught.value)


def test_nested_structs_are_converted_on_copies(destinations):
    params = PoolingParams(dimensions=np.int64(8), requires_token_ids=None)
    adapter = LoRARequest("a", np.int64(1), Path("folder"))
    request = request_with(params, lora_request=adapter, priority=None)
    admission.admit(request, destinations["both"])
    sent = request.pooling_params, request.lora_request
    values = sent[0].dimensions, sent[0].requires_token_ids, sent[1].lora_int_id, sent[1].lora_path
    assert repr((*values, request.priority)) == "(8, False, 1, 'folder', 0)"
    assert (type(params.dimensions), adapter.lora_path) == (np.int64, Path("folder"))


@pytest.mark.parametrize(("depth", "blamed"), [(MAX_DEPTH, None), (MAX_DEPTH + 1, "extra_kwargs")])
def test_the_limit_on_nesting_is_exact(depth, blamed):
    assert refused_parameter(admission.prepare, PoolingParams(extra_kwargs=nested(depth))) == blamed


@pytest.mark.parametrize(("n", "blamed"), [(1023, None), (1024, "extra_args")])
def test_size_counts_once_for_each_choice(n, blamed):
    params = SamplingParams(n=n, extra_args={"a": [0] * (MAX_BYTES // 1024 // BYTES_PER_VALUE)})
    assert refused_parameter(admission.prepare, params) == blamed


def test_endless_values_are_refused_at_once():
    cycle, doubled = [], [0]
    cycle.append(cycle)
    for _ in range(80):
        doubled = [doubled, doubled]
    admission.prepare(SamplingParams())
    for value in cycle, doubled:
        params, start = SamplingParams(extra_args={"a": value}), time.process_time()
        assert refused_parameter(admission.prepare, params) == "extra_args"
        assert time.process_time() - start < 1
