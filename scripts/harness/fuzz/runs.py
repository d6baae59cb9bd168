"""The runs of `scripts/fuzz`. Each returns counts, and a line for each case that went wrong."""

import os
from collections import Counter
from unittest import mock

from scripts.harness.fuzz import http, offline
from scripts.harness.fuzz.cases import http_cases, offline_cases
from scripts.harness.fuzz.outcomes import SERVED, compare, faults
from scripts.harness.offline import engine
from scripts.harness.server import serve

REPEATS = 4


def in_process(model, count, seed):
    cases = offline_cases(count, seed)
    with engine(model, **offline.SHORT_CONTEXT) as llm:
        ours = offline.run_all(llm, cases)
    with engine(model, "off", **offline.SHORT_CONTEXT) as llm:
        stock = offline.run_on_copies(llm, cases)
        counts, differences = compare(
            cases, ours, stock, lambda it: offline.run_on_copies(llm, [it] * REPEATS)
        )
    return _counts(ours) + counts, faults(cases, ours) + differences


def with_processes(model, count, seed):
    from vllm import LLM

    cases = offline_cases(count, seed + 1)
    options = {"distributed_executor_backend": "mp", "kv_cache_memory_bytes": 4 << 20}
    with mock.patch.dict(os.environ, VLLM_WORKER_MULTIPROC_METHOD="spawn"):
        llm = LLM(model, **options, **offline.SHORT_CONTEXT)
    try:
        ours = offline.run_all(llm, cases)
    finally:
        llm.llm_engine.engine_core.shutdown()
    return _counts(ours), faults(cases, ours)


def over_http(model, count, seed):
    cases = http_cases(count, seed)
    with serve(model, http.SHORT_CONTEXT, http.WORKER_PROCESSES) as server:
        ours = http.send_all(server, cases)
        assert http.send(server, http.HEALTHY).kind == SERVED, faults(cases, ours)[:20]
    sent = [index for index, case in enumerate(cases) if not http.kills_stock(case, ours[index])]
    with http.StockServer(model) as server:
        answers = dict(zip(sent, server.send_all([cases[index] for index in sent]), strict=True))
        stock = [answers.get(index) for index in range(len(cases))]
        counts, differences = compare(
            cases, ours, stock, lambda it: server.send_all([it] * REPEATS)
        )
    counts["starts of stock's server"] = server.starts
    return _counts(ours) + counts, faults(cases, ours) + differences


def _counts(outcomes):
    return Counter(cases=len(outcomes)) + Counter(outcome.kind for outcome in outcomes)


# Each with its share of the cases.
RUNS = {
    "in-process": (in_process, 0.2),
    "processes": (with_processes, 0.2),
    "http": (over_http, 0.6),
}
