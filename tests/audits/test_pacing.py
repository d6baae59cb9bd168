"""Audits take only what clients leave, on vLLM's real scheduler with a script for a model."""

import functools
import os
from collections import Counter
from unittest import mock

import numpy as np
import pytest

from tests.engine.scripted import TOKEN, ScriptedEngine, _batch_order
from vllm_safe_sampler.attach.seams import adopt

LONG = range(1, 200)


class Audited(ScriptedEngine):
    """Every rerun agrees with what was served."""

    def __init__(self, model, fraction=1, **options):
        from vllm_safe_sampler.audits import pacing
        from vllm_safe_sampler.audits.scheduler import AuditingScheduler

        super().__init__(model, **options)
        with mock.patch.object(pacing, "TOKENS_PER_STEP", 32):
            adopt(self.scheduler, AuditingScheduler).set_up_audits(fraction, lambda: self._hasher)
        self.scheduler._examiner._noise.probed = 0
        self._counts = Counter()

    def step(self):
        """Returns the tokens of clients' requests, and the number that an audit got."""
        from vllm.v1.outputs import ModelRunnerOutput

        from vllm_safe_sampler.audits.orders import ORDERS, SCORES, Scores

        step = self.scheduler.schedule()
        names, requests = list(step.num_scheduled_tokens), self.scheduler.requests
        output = ModelRunnerOutput(names, **_batch_order(ModelRunnerOutput, names))
        output.sampled_token_ids = [
            [] if requests[it].is_prefill_chunk else [TOKEN] for it in names
        ]
        scores = {}
        for name, order in vars(step).get(ORDERS, {}).items():
            ids = np.zeros((1, 4), int) if order.token_ids is None else order.token_ids
            scores[name] = Scores(ids, np.zeros(ids.shape), 0)
        output.num_nans_in_logits = {SCORES: scores}
        self.scheduler.update_from_output(step, output)
        clients = {it: step.num_scheduled_tokens[it] for it in names if "audit" not in it}
        return clients, step.total_num_scheduled_tokens - sum(clients.values())

    def finish(self):
        while self.scheduler.has_requests():
            self.step()
        for audit, count in self.scheduler.aftermath.take_news():
            self._counts[audit.reason or audit.outcome] += count
        return self._counts


@pytest.fixture
def audited(tiny_llama):
    with mock.patch.dict(os.environ):  # vLLM's CPU platform writes variables.
        yield functools.partial(Audited, tiny_llama.path)


def test_a_replay_comes_in_chunks_and_waits_for_a_clients_prefill(audited):
    engine = audited()
    engine.add("served", LONG, max_tokens=1)
    assert [engine.step() for _ in range(2)] == [({"served": len(LONG)}, 0), ({}, 32)]
    assert engine.scheduler.get_request_counts() == (0, 0)
    engine.add("next", range(300, 400), max_tokens=3)
    assert [engine.step() for _ in range(2)] == [({"next": 100}, 0), ({"next": 1}, 32)]
    assert engine.finish() == {"match": 2}
    assert not engine.scheduler.requests


@pytest.mark.parametrize("scarce", ["slots", "blocks"])
def test_a_replay_is_given_up_when_clients_need_what_it_holds(audited, scarce):
    engine = audited(max_num_seqs=2 if scarce == "slots" else 8)
    engine.add("served", LONG, max_tokens=1)
    for _ in range(6):
        engine.step()
    length = 5 if scarce == "slots" else 220
    for name, first in ("one", 300), ("two", 600):
        engine.add(name, range(first, first + length), max_tokens=4)
    steps = [engine.step() for _ in range(2)]
    assert [audit for _, audit in steps] == [0, 0]
    assert set(steps[scarce == "blocks"][0]) == {"one", "two"}
    assert engine.finish() == {"load": 1, "match": 2}


@pytest.mark.parametrize("policy", ["fcfs", "priority"])
def test_clients_get_the_same_steps_as_without_audits(audited, policy):
    def clients_steps(fraction):
        rng, engine, steps = np.random.default_rng(0), audited(fraction, **options), []
        for number in range(400):
            if rng.random() < 0.25:
                prompt = rng.integers(1, 2000, rng.integers(1, 60)).tolist()
                engine.add(f"client {number}", prompt, max_tokens=int(rng.integers(1, 20)))
            steps.append(engine.step()[0])
        return steps, engine.finish()

    options = {"max_num_seqs": 5, "max_num_batched_tokens": 48, "scheduling_policy": policy}
    (without, none), (with_audits, counts) = clients_steps(0), clients_steps(1)
    assert with_audits == without
    assert not none
    assert set(counts) == {"match", "load"}


def test_the_backlog_is_bounded_and_the_rest_is_counted(audited):
    from vllm_safe_sampler.audits.scheduler import MAX_BACKLOG

    engine = audited()
    for number in range(MAX_BACKLOG + 10):
        engine.add(f"client {number}", [1, 2], max_tokens=1)
        engine.step()
    assert engine.finish() == {"match": MAX_BACKLOG, "load": 10}


def test_about_the_fraction_is_audited(audited):
    engine = audited(0.2)
    engine.scheduler._lottery.seed(0)
    for number in range(500):
        engine.add(f"client {number}", [1, 2], max_tokens=1)
        counts = engine.finish()
    assert 70 < counts["match"] < 130


def test_a_replay_leaves_nothing_in_the_prefix_cache(audited):
    engine = audited()
    served = engine.add("served", LONG, max_tokens=1)
    assert engine.finish() == {"match": 1}
    blocks = engine.scheduler.kv_cache_manager.block_pool.blocks
    assert sum(block.block_hash is not None for block in blocks) == len(served.block_hashes)
