"""Awkward parameters: served by their one clear meaning, or refused by name, and never fatal."""

import asyncio
import copy
import json
import math
import os
import re
from unittest import mock

import numpy as np
import openai
import pytest
import torch

from scripts.harness.fuzz import http, runs
from scripts.harness.fuzz.cases import http_cases, nested
from scripts.harness.fuzz.outcomes import REFUSED, SERVED, faults
from scripts.harness.offline import engine, generate
from scripts.harness.server import serve
from scripts.harness.tiny import VOCAB_SIZE, TinyLlama
from tests.support.releases import is_since

pytestmark = pytest.mark.engine

LAST_SEED = 2**63 - 1
RANDOM = {"temperature": 1.0, "seed": 42}
# The first key of each is the one to blame.
FATAL_ON_A_WORKER = [
    {"logit_bias": dict.fromkeys(range(1025), 1.0)},
    {"allowed_token_ids": list(range(1025))},
    {"stop_token_ids": list(range(1, 129)), "min_tokens": 1},
]
TOO_WIDE_FOR_A_WORKER = [{"seed": 2**63}, {"seed": LAST_SEED, "n": 2}, {"max_tokens": 2**31}]
# Stock takes these on, and trips over them or spoils a row later in the step.
FATAL_LATER = [
    {"logprobs": 2.5, "temperature": np.float64(0.7)},
    {"logprobs": VOCAB_SIZE + 1},
    {"prompt_logprobs": VOCAB_SIZE + 1},
    {"logit_bias": {5: math.nan}},
    {"allowed_token_ids": [5.5]},
    {"_bad_words_token_ids": [[VOCAB_SIZE + 5]]},
]
MEANINGLESS = [
    {"logit_bias": {5: math.nan}},
    {"seed": 1.5},
    {"logprobs": 2.5, "temperature": np.float64(0.7)},
    {"allowed_token_ids": [5.5]},
    {"bad_words": ["\ud800"]},
    {"extra_args": nested(600)},
]
# Each with a plain way to say the same.
CLEAR = [
    ({**RANDOM, "top_p": 1e-40}, {}),
    ({**RANDOM, "top_p": 1e-50}, {}),
    ({**RANDOM, "top_k": 2**70}, RANDOM),
    ({**RANDOM, "seed": 42.0}, RANDOM),
    ({**RANDOM, "seed": 2**63 + 42}, RANDOM),
    ({"temperature": np.float32(1), "seed": np.int64(42), "logprobs": np.int8(1)}, RANDOM),
    ({"max_tokens": 2.0}, {}),
    ({"max_tokens": 2**63, "allowed_token_ids": [0]}, {"allowed_token_ids": [0]}),
    ({"ignore_eos": 1, "logit_bias": {0: 100}}, {"ignore_eos": True, "allowed_token_ids": [0]}),
    ({"allowed_token_ids": np.array([5, 9])}, {"allowed_token_ids": [5, 9]}),
    ({"logit_bias": {"5": torch.tensor(100.0)}}, {"allowed_token_ids": [5]}),
    ({"logit_bias": {5: math.inf}}, {"allowed_token_ids": [5]}),
    ({**RANDOM, "temperature": 0.5, "logit_bias": {5: 1e39}}, {"allowed_token_ids": [5]}),
    ({"logit_bias": {5: 1e20, 9: 1e30}}, {"allowed_token_ids": [9]}),
    ({"logit_bias": {5: math.inf}, "allowed_token_ids": [9]}, {"allowed_token_ids": [9]}),
    ({"repetition_penalty": 1e39, "allowed_token_ids": [72]}, {"allowed_token_ids": [72]}),
    ({"repetition_penalty": 1e-39}, {"repetition_penalty": 1e-6}),
    ({"logprobs": VOCAB_SIZE + 1, "prompt_logprobs": VOCAB_SIZE + 1}, {}),
    ({"extra_args": {"callback": lambda: None}}, {}),
]


def short(value):
    return re.sub(r" at 0x\w+", "", str(value))[:50]


def tokens(completions):
    return [list(completion.token_ids) for completion in completions]


class TestEngineInThisProcess:
    @pytest.fixture(scope="class")
    @classmethod
    def llm(cls, tiny_llama):
        with engine(tiny_llama.path, max_logprobs=VOCAB_SIZE + 1) as llm:
            yield llm

    @pytest.mark.parametrize("params", FATAL_ON_A_WORKER + MEANINGLESS, ids=short)
    def test_a_refusal_names_the_parameter_and_leaves_nothing(self, llm, tiny_llama, params):
        from vllm.exceptions import VLLMValidationError

        with pytest.raises(VLLMValidationError) as caught:
            generate(llm, "hello", **params)
        assert caught.value.parameter == next(iter(params))
        assert not llm.llm_engine.has_unfinished_requests()
        assert tokens(generate(llm, "hello", 1)) == [tiny_llama.greedy("hello", 1)]

    @pytest.mark.parametrize(
        "params", FATAL_ON_A_WORKER + TOO_WIDE_FOR_A_WORKER + FATAL_LATER, ids=short
    )
    def test_without_admission_the_worker_ends_that_request_alone(
        self, llm, tiny_llama, monkeypatch, params
    ):
        from vllm import SamplingParams

        from vllm_safe_sampler.frontend import admission

        monkeypatch.setattr(admission, "prepare", lambda params: params)
        monkeypatch.setattr(admission, "admit", lambda request, destination: None)
        neighbour = {"temperature": 0, "max_tokens": 2, "logit_bias": {5: -1.0}}
        batch = [SamplingParams(**it) for it in (neighbour, {"max_tokens": 2} | params, neighbour)]
        before, failed, after = llm.generate(["hello"] * 3, batch, use_tqdm=False)
        assert tokens(before.outputs + after.outputs) == [tiny_llama.greedy("hello", 2)] * 2
        last = failed.outputs[-1]
        assert (last.finish_reason, list(last.token_ids)) == ("error", [])
        names = "|".join(params).replace("_bad_words_token_ids", "bad_words")
        assert re.match(rf"invalid_parameters: .*\b({names})\b", last.stop_reason)

    @pytest.mark.parametrize(
        ("field", "value", "name"),
        [
            ("temperature", math.nan, "temperature"),
            ("n", 10**12, "n"),
            ("_bad_words_token_ids", [[VOCAB_SIZE]], "bad_words"),
            ("_bad_words_token_ids", [[]], "bad_words"),
            ("_all_stop_token_ids", {-1}, "stop_token_ids"),
        ],
    )
    def test_fields_set_after_construction_are_checked(self, llm, field, value, name):
        from vllm import SamplingParams
        from vllm.exceptions import VLLMValidationError

        params = SamplingParams(min_tokens=1, skip_clone=True)
        setattr(params, field, value)
        with pytest.raises(VLLMValidationError) as caught:
            llm.generate("hello", params, use_tqdm=False)
        assert caught.value.parameter == name

    @pytest.mark.parametrize(("params", "plain"), CLEAR, ids=short)
    def test_one_clear_meaning_is_served(self, llm, params, plain):
        from vllm import SamplingParams

        both = [
            SamplingParams(**{"temperature": 0, "max_tokens": 2} | it) for it in (params, plain)
        ]
        served, twin = (it.outputs[0] for it in llm.generate(["hello"] * 2, both, use_tqdm=False))
        assert (served.token_ids, served.finish_reason) == (twin.token_ids, twin.finish_reason)
        assert (served.finish_reason != "error", served.safe_sampler) == (True, None)

    @pytest.mark.parametrize(
        "params",
        [
            {"allowed_token_ids": list(range(1, 1025))},
            {"logit_bias": dict.fromkeys(range(1, 1025), 1.0)},
            {"stop_token_ids": list(range(128)), "min_tokens": 2},
            {"logit_bias": {72: 1e15}, "repetition_penalty": 1e-15, "temperature": 0.01},
            {"allowed_token_ids": [72, 69], "repetition_penalty": 1e300, "temperature": 0.01},
            {"top_p": 2e-38, "min_p": 1.0, "temperature": 2.0, "seed": -(2**63)},
            {"extra_args": nested(100)},
        ],
        ids=short,
    )
    def test_parameters_at_the_limits_work(self, llm, params):
        (output,) = generate(llm, "hello", 2, **params)
        assert (output.finish_reason, output.safe_sampler) == ("length", None)

    @pytest.mark.parametrize("skip_clone", [False, True])
    def test_the_callers_parameters_are_left_as_they_were(self, llm, skip_clone):
        from vllm import SamplingParams

        given = {"seed": 42.0, "top_p": 1e-40, "logit_bias": {5: math.inf}, "max_tokens": 1.0}
        params = SamplingParams(**copy.deepcopy(given), skip_clone=skip_clone)
        assert tokens(llm.generate("hello", params, use_tqdm=False)[0].outputs) == [[5]]
        assert repr({name: getattr(params, name) for name in given}) == repr(given)

    def test_a_childs_seed_wraps_around(self, llm):
        from vllm import SamplingParams

        params = [
            SamplingParams(n=n, seed=seed, max_tokens=2)
            for n, seed in [(2, LAST_SEED), (1, LAST_SEED), (1, 0)]
        ]
        parent, first, second = llm.generate(["hello"] * 3, params, use_tqdm=False)
        assert tokens(parent.outputs) == tokens(first.outputs + second.outputs)

    @pytest.mark.parametrize(
        "constraint", [{"regex": "[0-9]{3}"}, {"allowed_token_ids": list(range(16, 26))}], ids=short
    )
    def test_offline_beam_search_obeys_both_constraints_that_it_takes(self, llm, constraint):
        from vllm.sampling_params import BeamSearchParams, StructuredOutputsParams

        if not {"regex", *BeamSearchParams.__struct_fields__} >= constraint.keys():
            pytest.skip("this vLLM's beam search does not take it")
        if "regex" in constraint:
            grammar = StructuredOutputsParams(**constraint)
            grammar._backend = "xgrammar"  # Offline beam search refuses the default, "auto".
            constraint = {"structured_outputs": grammar}
        params = BeamSearchParams(beam_width=2, max_tokens=3, **constraint)
        (output,) = llm.beam_search([{"prompt": "hi"}], params)
        assert output.sequences
        assert all(re.fullmatch("hi[0-9]{3}", beam.text) for beam in output.sequences)


class TestEngineProcess:
    @pytest.fixture(scope="class")
    @classmethod
    def runner(cls):
        with asyncio.Runner() as runner:
            yield runner

    @pytest.fixture(scope="class")
    @classmethod
    def llm(cls, tiny_llama, runner):
        # vLLM's CPU platform writes variables that would leak into later servers.
        with mock.patch.dict(os.environ, VLLM_WORKER_MULTIPROC_METHOD="spawn"):
            from vllm import AsyncEngineArgs
            from vllm.v1.engine.async_llm import AsyncLLM

            async def start():
                args = AsyncEngineArgs(tiny_llama.path, kv_cache_memory_bytes=4 << 20)
                return AsyncLLM.from_engine_args(args)

            llm = runner.run(start())
            yield llm
            llm.shutdown()

    @pytest.fixture
    def ask(self, llm, runner):
        from vllm import SamplingParams

        async def last_tokens(prompt, params, **options):
            params = SamplingParams(**{"temperature": 0, "max_tokens": 2, **params})
            outputs = [it async for it in llm.generate(prompt, params, "id", **options)]
            return list(outputs[-1].outputs[0].token_ids)

        def ask(prompt, params=(), **options):
            return runner.run(asyncio.wait_for(last_tokens(prompt, dict(params), **options), 20))

        return ask

    @pytest.fixture
    def refuses(self, llm, ask, tiny_llama):
        from vllm.exceptions import VLLMValidationError

        def refuses(name, *args, **options):
            with pytest.raises(VLLMValidationError) as caught:
                ask(*args, **options)
            assert caught.value.parameter == name
            assert not llm.output_processor.has_unfinished_requests()
            assert ask("hello") == tiny_llama.greedy("hello", 2)

        return refuses

    @pytest.mark.parametrize(
        "options",
        [
            {"priority": 0.5},
            {"priority": 2**64},
            {"session_id": "\ud800"},
            {"reasoning_parser_kwargs": nested(600)},
            {"reasoning_ended": "perhaps"},
        ],
        ids=ascii,
    )
    def test_fields_beside_the_sampling_parameters_are_checked(self, refuses, options):
        refuses(next(iter(options)), "hello", **options)

    def test_what_cannot_be_encoded_leaves_no_request_behind(self, refuses):
        refuses("extra_args", "hello", {"extra_args": {"callback": lambda: None}})

    def test_vllms_own_refusal_keeps_its_message(self, ask):
        from vllm.exceptions import VLLMValidationError

        with pytest.raises(VLLMValidationError, match="trace_decode_token_ids"):
            ask("hello", {"trace_decode_token_ids": [-1]})

    def test_numpy_values_cross_to_the_engine(self, ask, tiny_llama):
        prompt = {"prompt_token_ids": list(np.array(tiny_llama.encode("hello"))), "cache_salt": 7}
        params = {"max_tokens": np.int64(2), "extra_args": {"scale": [np.float32(2)]}}
        assert ask(prompt, params, priority=np.int64(0)) == tiny_llama.greedy("hello", 2)

    @pytest.mark.parametrize("where", ["session", "chunk"])
    def test_streaming_input_is_checked(self, refuses, where):
        from vllm import SamplingParams
        from vllm.engine.protocol import StreamingInput

        params = {"session": {}, "chunk": {}, where: FATAL_ON_A_WORKER[2]}

        async def chunks():
            yield StreamingInput("he", SamplingParams(max_tokens=1))
            yield StreamingInput("llo", SamplingParams(max_tokens=1, **params["chunk"]))

        refuses("stop_token_ids", chunks(), params["session"])

    @pytest.mark.parametrize(("name", "value"), [("n", 10**12), ("seed", 1.5)])
    def test_a_ready_made_request_is_checked(self, llm, refuses, name, value):
        from vllm import SamplingParams

        request = llm.input_processor.process_inputs("id", "hi", SamplingParams(), ("generate",))
        setattr(request.sampling_params, name, value)
        refuses(name, request)


class TestServerWithWorkerProcesses:
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, tmp_path_factory):
        model = TinyLlama(tmp_path_factory.mktemp("healthy"), poisoned=False)
        with serve(model.path, http.SHORT_CONTEXT, http.WORKER_PROCESSES) as server:
            yield server

    @pytest.mark.parametrize("stream", [False, True])
    @pytest.mark.parametrize(
        "params",
        [{"allowed_token_ids": list(range(1200))}, {"kv_transfer_params": nested(600)}],
        ids=short,
    )
    def test_a_stream_is_refused_before_it_begins(self, server, params, stream):
        with pytest.raises(openai.BadRequestError) as caught:
            server.complete("hi", stream=stream, **params)
        assert caught.value.param == next(iter(params))

    def test_a_childs_seed_wraps_around(self, server):
        reply = server.openai.completions.create(
            model="tiny", prompt="Hello", max_tokens=2, n=2, seed=LAST_SEED
        )
        twins = [server.complete("Hello", 2, temperature=1, seed=seed) for seed in (LAST_SEED, 0)]
        assert [it.text for it in reply.choices] == [it.text for it in twins]

    def test_beam_search_refuses_a_constraint_or_obeys_it(self, server):
        beams = {"use_beam_search": True, "n": 2}
        with pytest.raises(openai.BadRequestError) as caught:
            server.complete("hi", 3, **beams, structured_outputs={"regex": "[0-9]{3}"})
        assert caught.value.param == "structured_outputs"
        try:
            choice = server.complete("hi", 2, **beams, allowed_token_ids=[5, 9])
        except openai.BadRequestError as error:
            assert (error.param, is_since("0.33")) == ("allowed_token_ids", False)
        else:
            assert set(choice.token_ids) <= {5, 9}

    @pytest.mark.parametrize("value", ["a", [1]])
    def test_a_field_that_trips_vllms_validator_is_named(self, server, value):
        with pytest.raises(openai.BadRequestError) as caught:
            server.complete("hi", structured_outputs=value)
        assert "structured_outputs" in caught.value.message

    @pytest.mark.parametrize("field", [{"priority": 2**70}, {"user": "\ud800"}], ids=ascii)
    def test_a_responses_stream_ends_with_its_late_refusal(self, server, field):
        body = json.dumps({"model": "tiny", "input": "hi", "stream": True, **field})
        headers = {"content-type": "application/json"}
        reply = server.http.post("/v1/responses", content=body, headers=headers)
        last = json.loads(reply.text.split("data: ")[-1])
        assert next(iter(field)) in last.get("error", last)["message"]

    def test_a_responses_stream_is_not_refused_for_what_it_does_not_echo(self, server):
        body = {"model": "tiny", "input": "hi", "stream": True, "max_output_tokens": 2}
        unused = json.loads('{"a": ' * 300 + "1" + "}" * 300)
        reply = server.http.post("/v1/responses", json={**body, "chat_template_kwargs": unused})
        assert "response.output_text.delta" in reply.text

    def test_short_fuzz(self, server):
        cases = http_cases(150, seed=0)
        outcomes = http.send_all(server, cases)
        assert faults(cases, outcomes) == []
        assert {outcome.kind for outcome in outcomes} == {SERVED, REFUSED}
        assert http.send(server, http.HEALTHY).kind == SERVED


def test_short_fuzz_beside_stock(tmp_path):
    counts, problems = runs.in_process(TinyLlama(tmp_path, poisoned=False).path, 60, seed=0)
    assert problems == []
    assert counts["same answer"] > 20
