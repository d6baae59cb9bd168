"""When the canary condemns an engine. A script stands in for the engine's answers."""

import asyncio
from types import SimpleNamespace

import pytest

pytestmark = pytest.mark.slow

PASS, DEAD, REFUSED, ABORTED, ASLEEP, UPDATED, REMOVED, HANGS = range(8)
RANK = 3


class ScriptedLLM:
    errored, tokenizer = False, None

    def __init__(self, script):
        from vllm_safe_sampler.frontend.canary import Canary
        from vllm_safe_sampler.frontend.metrics import Metrics

        self.script, self.told, self.prompts, self.aborted = list(script), [], [], []
        self.version, self.fails = 0, False
        self.model_config = SimpleNamespace(
            max_model_len=14, runner_type="generate", is_encoder_decoder=False
        )
        self.output_processor = SimpleNamespace(canary_ids=set(), metrics=Metrics())
        self.engine_core = SimpleNamespace(core_engines=[b"\3\0"], _call_utility_async=self.status)
        self.canary = Canary(self)

    async def status(self, method, version, failing, engine):
        is_asleep = False
        if version is not None:
            self.told.append(failing)
            self.fails = self.fails if failing is None else failing
        elif self.script[0] in (ASLEEP, UPDATED):
            is_asleep = self.script.pop(0) == ASLEEP
            self.version += 1
        return "", self.version, not is_asleep, 0, False, self.fails, []

    async def get_supported_tasks(self):
        return ["generate"]

    async def abort(self, request_id):
        self.aborted.append(request_id)

    async def generate(self, prompt, params, request_id, data_parallel_rank):
        from vllm_safe_sampler import InvalidLogitsError

        self.prompts.append(tuple(prompt["prompt_token_ids"]))
        answer = self.script.pop(0)
        if answer == REMOVED:
            self.engine_core.core_engines = []
        if answer in (REMOVED, HANGS):
            await asyncio.Event().wait()
        if answer in (DEAD, REFUSED):
            raise ValueError() if answer == REFUSED else InvalidLogitsError()
        reason = "length" if answer == PASS else "abort"
        yield SimpleNamespace(outputs=[SimpleNamespace(finish_reason=reason)])


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    from vllm_safe_sampler.frontend import canary

    monkeypatch.setattr(canary, "PAUSE_SECONDS", 0.001)
    monkeypatch.setattr(canary, "BROKEN_PAUSE_SECONDS", 0.001)


@pytest.mark.parametrize(
    ("script", "told"),
    [
        ([PASS], [False]),
        ([DEAD, DEAD, PASS], [False]),
        ([DEAD, DEAD, REFUSED], [None]),
        ([ABORTED, PASS], [False]),
        ([DEAD, DEAD, ASLEEP], []),
        ([DEAD, DEAD, UPDATED, DEAD, PASS], [False]),
        ([DEAD, DEAD, ABORTED, DEAD, REFUSED, DEAD, ASLEEP, PASS], [True, None, False]),
        ([DEAD, DEAD, DEAD, REMOVED], [True]),
    ],
)
def test_three_failures_condemn_and_one_pass_or_removal_ends_it(script, told):
    from prometheus_client import REGISTRY

    from vllm_safe_sampler.frontend.canary_request import NUM_TOKENS

    llm = ScriptedLLM(script)

    async def watch():
        llm.canary.suspect(RANK)
        await asyncio.wait_for(*asyncio.all_tasks() - {asyncio.current_task()}, 10)

    asyncio.run(watch())
    assert (llm.script, llm.told) == ([], told)
    assert len(set(llm.prompts[:3])) == len(llm.prompts[:3])
    assert max(map(len, llm.prompts)) == 14 - NUM_TOKENS
    labels = {"model_name": "", "engine": str(RANK)}
    assert REGISTRY.get_sample_value("safe_sampler_canary_failing", labels) == 0
    assert not llm.output_processor.canary_ids


def test_it_leaves_the_engine_for_a_trainers_call_and_comes_back():
    llm = ScriptedLLM([HANGS, PASS])

    async def interrupt():
        decided = asyncio.create_task(llm.canary.decide(RANK))
        while not llm.prompts:
            await asyncio.sleep(0)
        async with llm.canary.standing_aside():
            assert len(llm.aborted) == 1
            await asyncio.sleep(0.05)
            assert (len(llm.prompts), decided.done()) == (1, False)
        await decided

    asyncio.run(asyncio.wait_for(interrupt(), 10))
    assert llm.told == [False]
