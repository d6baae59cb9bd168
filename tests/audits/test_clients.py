"""`audit` for an engine in a process of its own."""

import asyncio
import json
import os
from unittest import mock

import pytest

from scripts.harness.server import ON_WORKERS
from tests.audits.inside import TEXT
from vllm_safe_sampler import audit, stats

pytestmark = pytest.mark.engine
PLANT = json.dumps({"kind": "blocks"})


@pytest.fixture
def options(tiny_llama, monkeypatch):
    monkeypatch.syspath_prepend(ON_WORKERS)
    with mock.patch.dict(os.environ):
        yield {"model": tiny_llama.path, "worker_extension_cls": "block_faults.BlockFaults"}


def outcomes(audits):
    return [[it.outcome for it in completions] for completions in audits]


def test_llm(options):
    from vllm import LLM, SamplingParams

    llm = LLM(**options)
    try:
        outputs = llm.generate(["a", TEXT], SamplingParams(max_tokens=3, logprobs=1, n=2))
        outputs[1].outputs[1].logprobs.reverse()
        assert outcomes(audit(llm, outputs)) == [["match", "match"], ["match", "mismatch"]]
        assert stats(llm)["audits"] == {"match": 3, "mismatch": 1, "skipped": 0}
        assert llm.generate("a")[0].finished
    finally:
        llm.llm_engine.engine_core.shutdown()


def test_async_llm_serves_on_while_it_audits(options):
    from vllm import AsyncEngineArgs, SamplingParams
    from vllm.v1.engine.async_llm import AsyncLLM

    async def rollout(name):
        params = SamplingParams(max_tokens=6, logprobs=1, seed=0)
        return [it async for it in llm.generate(f"{name} {TEXT}", params, name)][-1]

    async def run():
        await llm.collective_rpc("plant", args=(PLANT,))
        outputs = [await rollout(name) for name in ("clean", "block-zeroed")]
        audits, again = await asyncio.gather(audit(llm, outputs), rollout("clean"))
        assert again.outputs[0].token_ids == outputs[0].outputs[0].token_ids
        return audits

    llm = AsyncLLM.from_engine_args(AsyncEngineArgs(**options))
    try:
        assert outcomes(asyncio.run(run())) == [["match"], ["mismatch"]]
    finally:
        llm.shutdown()
