"""Seeded mixed traffic against a real server, while one-off faults strike at random."""

import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import openai

from scripts.harness.server import WITH_FAULTS, serve, wait_until

CLIENTS = 6
# Room for about four requests, so that six clients force preemption.
SMALL_CACHE = ("--num-gpu-blocks-override=11", "--max-model-len=64", "--max-num-batched-tokens=48")
PREFIXES = ("A shared first block, ", "Another one in common: ")


@dataclass(frozen=True)
class Job:
    prompt: str
    max_tokens: int
    seed: int | None  # None is greedy.

    def params(self):
        return {} if self.seed is None else {"temperature": 0.8, "top_k": 40, "seed": self.seed}


def soak(model, policy, num_requests, num_jobs, fault_every, *server_args, seed=0):
    """Returns counts. Each reply is compared with its twin from before any fault was planted."""
    rng = random.Random(seed)
    jobs = [
        Job(
            rng.choice(PREFIXES) + "".join(rng.choices("abcdef ", k=rng.randrange(3, 10))),
            rng.randrange(4, 10),
            rng.choice([None, rng.randrange(1000)]),
        )
        for _ in range(num_jobs)
    ]
    styles = rng.choices(["whole", "stream", "disconnect"], [4, 5, 1], k=num_requests)
    plan = [(f"soak{i}x", rng.choice(jobs), style) for i, style in enumerate(styles)]
    args = (*WITH_FAULTS, *SMALL_CACHE, "--async-scheduling", f"--safe-sampler-policy={policy}")
    with serve(model.path, *args, *server_args) as server, ThreadPoolExecutor(CLIENTS) as pool:
        greedy = {job: model.greedy(job.prompt, job.max_tokens) for job in jobs if job.seed is None}
        seeded = [job for job in jobs if job not in greedy]
        twins = pool.map(lambda job: _send(server, "twin", job, "whole"), seeded)
        twins = greedy | dict(zip(seeded, twins, strict=True))

        with server.fault("attention", every=fault_every, seed=seed) as struck:
            replies = list(pool.map(lambda request: _send(server, *request), plan))
            wait_until(lambda: not server.metric("vllm:num_requests_running"))

        again = {request.split("-")[1] for request in struck if request.endswith("-again")}
        counts = _compare(plan, replies, twins, {it.split("-")[1] for it in struck} - again)
        counts["hit again in a prefill"] = len(again)
        counts["faults"] = len(struck)
        counts["preemptions"] = int(server.metric("vllm:num_preemptions_total"))
        if policy != "off":
            counts["preemptions"] -= int(server.metric("safe_sampler_retries_total"))
        counts["engine alive"] = int(server.is_alive())
        counts["cache in use"] = server.metric("vllm:kv_cache_usage_perc")
        counts["histories left"] = int(*server.rpc("count_objects", "History"))
        return counts


def _send(server, name, job, style):
    """The tokens received, or None after an error."""
    params = {"max_tokens": job.max_tokens, "request_id": name, **job.params()}
    try:
        if style == "whole":
            return server.complete(job.prompt, **params).token_ids
        tokens = []
        with server.complete(job.prompt, stream=True, **params) as stream:
            for chunk in stream:
                tokens += chunk.choices[0].token_ids
                if style == "disconnect":
                    break
        return tokens
    except openai.APIError:
        return None


def _compare(plan, replies, twins, hit):
    counts = Counter(requests=len(plan))
    for (name, job, style), tokens in zip(plan, replies, strict=True):
        expected = twins[job][: len(tokens or ())] if style == "disconnect" else twins[job]
        counts["errors"] += tokens is None
        counts["wrong replies"] += tokens is not None and tokens != expected
        counts["wrong tokens"] += sum(a != b for a, b in zip(tokens or (), expected, strict=False))
        if name in hit and style != "disconnect":
            counts["hit"] += 1
            counts["healed"] += tokens == expected
    return counts
