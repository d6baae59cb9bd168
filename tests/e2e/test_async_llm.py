"""`AsyncLLM` as trainers and other servers use it, in a mode that refuses greedy requests."""

import asyncio
import contextlib
import json
import os
import uuid
from unittest import mock

import pytest

from scripts.harness.server import ON_WORKERS
from scripts.harness.tiny import POISON

pytestmark = pytest.mark.engine


@pytest.fixture(scope="module")
def running(tiny_llama):
    with mock.patch.dict(os.environ), pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(ON_WORKERS)
        from vllm import AsyncEngineArgs
        from vllm.v1.engine.async_llm import AsyncLLM

        args = AsyncEngineArgs(
            tiny_llama.path,
            worker_extension_cls="planted_faults.Faults",
            return_sampling_mask=True,
            logprobs_mode="processed_logprobs",
        )
        llm = AsyncLLM.from_engine_args(args)
        with asyncio.Runner() as runner:
            yield llm, runner
            llm.shutdown()


@pytest.fixture
def llm(running):
    return running[0]


@pytest.fixture
def run(running):
    return running[1].run


@contextlib.asynccontextmanager
async def bad_head(llm, rows):
    await llm.collective_rpc("plant", args=(json.dumps({"kind": "head", "rows": rows}),))
    try:
        yield
    finally:
        await llm.collective_rpc("cure")


async def answer(llm, prompt, **params):
    """As callers who take the first output for the whole answer."""
    from vllm.sampling_params import RequestOutputKind, SamplingParams

    params = SamplingParams(top_k=1, max_tokens=3, **params)
    params.output_kind = RequestOutputKind.FINAL_ONLY
    async for output in llm.generate(prompt, params, uuid.uuid4().hex):
        return output.outputs[0]


async def until_gauge_is(llm, value):
    from prometheus_client import REGISTRY

    labels = {"model_name": llm.model_config.served_model_name, "engine": "0"}
    async with asyncio.timeout(30):
        while REGISTRY.get_sample_value("safe_sampler_canary_failing", labels) != value:
            await asyncio.sleep(0.1)


def test_a_truncated_answer_comes_only_inside_the_error(llm, run, tiny_llama):
    with pytest.raises(Exception, match=r"invalid_logits: .*output position 1") as caught:
        run(answer(llm, "hi", allowed_token_ids=[tiny_llama.poison_id]))
    assert caught.value.output.outputs[0].text == POISON


def test_repairs_end_once_serving_classes_stand_between_engine_and_client(llm, run, monkeypatch):
    from vllm.entrypoints.openai.models.serving import OpenAIServingModels

    async def with_damage():
        async with bad_head(llm, [9]):
            return await answer(llm, "hello")

    assert run(with_damage()).safe_sampler == {"repaired_steps": 3, "retries": 1}
    monkeypatch.setattr(llm.output_processor, "callers_see_marks", True)  # To restore it.
    OpenAIServingModels(llm, [])
    with pytest.raises(Exception, match="could not say so"):
        run(with_damage())


def test_the_canary_runs_here_and_stops_paging_when_its_engine_is_removed(llm, run, monkeypatch):
    async def break_and_scale_down():
        async with bad_head(llm, "all"):
            with pytest.raises(Exception, match="invalid_logits"):
                await answer(llm, "hello")
            await until_gauge_is(llm, 1)
            # Elastic scaling needs several GPUs. This is what the frontend sees of it.
            with monkeypatch.context() as patch:
                patch.setattr(llm.engine_core, "core_engines", [])
                await until_gauge_is(llm, 0)

    run(break_and_scale_down())
