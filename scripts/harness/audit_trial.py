"""Sends clean and spoiled requests to a real server that audits all of them, and counts."""

import json
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from scripts.harness import audit_traffic
from scripts.harness.server import serve, wait_until

AUDITS = "safe_sampler_audits_total"
WITH_BLOCK_FAULTS = ("--worker-extension-cls", "block_faults.BlockFaults")
KINDS = ("zeroed", "swapped", "stale")
AT_ONCE = 20


def outcomes(server):
    return Counter({it.labels["outcome"]: int(it.value) for it in server.samples(AUDITS)})


def audited(server, bodies, seconds=600):
    """Sends them at once, and returns the outcomes of their audits."""
    before = outcomes(server)

    def send(body):
        server.http.post("/v1/completions", json={"model": "tiny", **body}).raise_for_status()

    with ThreadPoolExecutor(len(bodies)) as pool:
        list(pool.map(send, bodies))
    wait_until(lambda: (outcomes(server) - before).total() >= len(bodies), seconds)
    return outcomes(server) - before


def trial(model, num_clean, num_faults, *server_args, seed=0, jitter=False, progress=print):
    """Rounds of clean requests take turns with rounds of spoiled ones, so that each is counted."""
    from transformers import AutoConfig

    rng, vocab_size = random.Random(seed), AutoConfig.from_pretrained(model).vocab_size
    options = "--safe-sampler-audit=1", f"--max-num-seqs={AT_ONCE + 4}", *WITH_BLOCK_FAULTS
    clean, spoiled = Counter(), {kind: Counter() for kind in KINDS}
    num_rounds = -(-num_clean // AT_ONCE)
    with serve(model, *options, *server_args) as server:
        if jitter:
            server.rpc("plant", json.dumps({"kind": "jitter"}))
        with server.fault("blocks", seed=seed) as struck:
            for round in range(num_rounds):
                count = min(AT_ONCE, num_clean - round * AT_ONCE)
                clean += audited(
                    server, [audit_traffic.mixed(rng, vocab_size) for _ in range(count)]
                )
                kind = KINDS[round % len(KINDS)]
                # With a salt of its own, its spoiled block reaches no clean request.
                names = [f"block-{kind}-{i}" for i in range(round, num_faults, num_rounds)]
                bodies = [
                    audit_traffic.ordinary(rng) | {"request_id": name, "cache_salt": name}
                    for name in names
                ]
                spoiled[kind] += audited(server, bodies) if bodies else Counter()
                progress(f"{dict(clean)} clean, {dict(sum(spoiled.values(), Counter()))} spoiled")
        assert len(struck) == num_faults, "some faults were not planted"
        reasons = {
            it.labels["reason"]: int(it.value)
            for it in server.samples("safe_sampler_audit_skips_total")
            if it.value
        }
    return {"clean": clean, **spoiled}, reasons
