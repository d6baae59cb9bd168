"""When the canary condemns an engine. A script stands in for the engine's answers."""

import asyncio
from types import SimpleNamespace

import pytest

pytestmark = pytest.mark.slow

PASS, DEAD, REFUSED, DEAD_WHILE_UPDATING, REMOVED = range(5)


class ScriptedLLM:
    errored, tokenizer = False, None

    def __init__(self, script):
        self.script, self.statuses, self.prompts = list(script), [], []
        self.model_config = SimpleNamespace(max_model_len=14)
        self.output_processor = SimpleNamespace(canary_ids=set())
        self.engine_core = SimpleNamespace(core_engines=[b"\3\0"], _call_utility_async=self.tell)

    async def tell(self, method, failing, engine):
        self.statuses.append(failing)

    async def generate(self, prompt, params, request_id, data_parallel_rank):
        from vllm_safe_sampler.frontend.errors import InvalidLogitsError

        self.prompts.append(tuple(prompt["prompt_token_ids"]))
        answer = self.script.pop(0)
        if answer == REMOVED:
            self.engine_core.core_engines = []
            await asyncio.Event().wait()
        if answer == DEAD:
            self.canary.suspect(3)
        if answer != PASS:
            raise ValueError() if answer == REFUSED else InvalidLogitsError()
        yield SimpleNamespace(outputs=[SimpleNamespace(finish_reason="length")])


@pytest.mark.parametrize(
    ("script", "statuses"),
    [
        ([PASS], []),
        ([DEAD, DEAD, PASS], []),
        ([DEAD, DEAD, REFUSED], []),
        ([DEAD, DEAD, DEAD_WHILE_UPDATING], []),
        ([DEAD, DEAD, DEAD, REFUSED, DEAD, PASS], [True, False]),
        ([DEAD, DEAD, DEAD, REMOVED], [True]),
    ],
)
def test_three_failures_condemn_and_one_pass_or_removal_ends_it(monkeypatch, script, statuses):
    from prometheus_client import REGISTRY

    from vllm_safe_sampler.frontend import canary

    monkeypatch.setattr(canary, "PAUSE_SECONDS", 0.001)
    monkeypatch.setattr(canary, "BROKEN_PAUSE_SECONDS", 0.001)
    llm = ScriptedLLM(script)

    async def watch():
        llm.canary = canary.Canary(llm)
        llm.canary.suspect(3)
        await asyncio.wait_for(*asyncio.all_tasks() - {asyncio.current_task()}, 10)

    asyncio.run(watch())
    assert (llm.script, llm.statuses) == ([], statuses)
    assert len(set(llm.prompts[:3])) == len(llm.prompts[:3])
    assert max(map(len, llm.prompts)) == 14 - canary.NUM_TOKENS
    assert REGISTRY.get_sample_value("safe_sampler_canary_failing") == 0
    assert not llm.output_processor.canary_ids
