"""The drill's fault for a server that audits: KV that is wrong but finite."""

import time
import uuid
from collections import Counter

from vllm_safe_sampler.check.faults import PACKED_EMBEDDING, Fault, Observation, Scene
from vllm_safe_sampler.contract.audits import Outcome

AUDIT_SECONDS = 300  # The first audit also measures the replica's noise.


def wrong_kv(scene: Scene) -> Observation:
    engine, prompt, name = scene.engine, scene.long.prompt_ids, uuid.uuid4().hex
    order = {"request_id": name, "token_ids": sorted(set(prompt)), "value": "1", "once": True}
    # Every order to the workers cancels audits, so the fault stays until this one is over.
    with engine.fault("spoil_prompt", PACKED_EMBEDDING, **order):
        before = engine.audits()
        struck = engine.complete(prompt, request_id=name, cache_salt=name)
        found: Counter[str] = Counter()
        deadline = time.monotonic() + AUDIT_SECONDS
        while before and not found and time.monotonic() < deadline:
            time.sleep(0.2)
            found = engine.audits() - before
    later = scene.judge(engine.complete(prompt, cache_salt=name), scene.long)
    return Observation(
        f"{struck}\nIts audit: {', '.join(found) or 'none'}\n"
        f"The same prompt again: {later.happened}",
        Outcome.MISMATCH in found and later.held,
    )


AUDIT_FAULT = Fault(
    "KV is wrong but finite",
    wrong_kv,
    "its audit is a mismatch, and the next request with that prompt gets the right tokens",
)
