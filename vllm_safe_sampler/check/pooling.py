"""The drill's faults for a pooling model."""

import uuid

from vllm_safe_sampler.check.client import Engine, Reply
from vllm_safe_sampler.check.faults import (
    PACKED_EMBEDDING,
    READINESS,
    Fault,
    Observation,
    watch_readiness,
)
from vllm_safe_sampler.check.results import DrillError
from vllm_safe_sampler.contract.messages import INVALID_OUTPUT

PROMPT_LENGTH = 6
# As a share of the largest value, or of 1. In 16 bits, rounding varies with the batch.
FLOAT32_TOLERANCE, TOLERANCE = 1e-3, 5e-2


class PoolingScene:
    """Two prompts that share no token, and what the healthy model makes of the first."""

    def __init__(self, engine: Engine) -> None:
        start = engine.model.vocab_size // 2  # Past the special tokens.
        self.engine, self.is_strict = engine, False  # Both policies promise the same.
        self.prompt = list(range(start, start + PROMPT_LENGTH))
        self.other = list(range(start - PROMPT_LENGTH, start))
        self.healthy = engine.pool(self.prompt)
        if self.healthy.status != 200 or self.healthy.mark:
            raise DrillError(f"with no fault planted, a request to /pooling got {self.healthy}")

    def is_right(self, reply: Reply) -> bool:
        model, expected = self.engine.model, self.healthy.values
        share = FLOAT32_TOLERANCE if model.is_exact else TOLERANCE
        tolerance = share * max([1, *map(abs, expected)])
        return (reply.status, len(reply.values)) == (200, len(expected)) and all(
            abs(value - right) <= tolerance
            for value, right in zip(reply.values, expected, strict=True)
        )


def one_off_nan(scene: PoolingScene) -> Observation:
    name = uuid.uuid4().hex
    order = {"request_id": name, "token_ids": scene.prompt, "value": "nan", "once": True}
    with scene.engine.fault("spoil_prompt", PACKED_EMBEDDING, **order):
        reply = scene.engine.pool(scene.prompt, request_id=name)
    if not scene.is_right(reply):
        return Observation(f"{reply} in place of {scene.healthy}", False)
    return Observation(str(reply), reply.mark.get("retries", 0) > 0)


def overflow(scene: PoolingScene) -> Observation:
    engine, name = scene.engine, uuid.uuid4().hex
    order = {"request_id": name, "token_ids": scene.other, "value": "inf", "once": False}
    with engine.fault("spoil_prompt", PACKED_EMBEDDING, **order):
        struck = engine.pool(scene.prompt, scene.other, request_id=name)
        following = engine.pool(scene.prompt)
    hint = "--dtype" if engine.model.dtype == "float16" else ""
    return Observation(
        f"{struck}\nThe next request: {following}",
        struck.is_error(500, INVALID_OUTPUT, "input 1", hint) and scene.is_right(following),
    )


def every_answer_nan(scene: PoolingScene) -> Observation:
    engine = scene.engine
    fault = engine.fault("spoil_all_prompts", PACKED_EMBEDDING)
    return watch_readiness(engine, fault, lambda: engine.pool(scene.prompt), INVALID_OUTPUT)


POOLING_FAULTS = (
    Fault("A one-off NaN in a kernel", one_off_nan, "recomputed: the right output"),
    Fault("An input overflows", overflow, f"500 {INVALID_OUTPUT}, naming the input"),
    Fault(
        "Every answer is NaN",
        every_answer_nan,
        f"500 {INVALID_OUTPUT}. {READINESS} is 503 until it recovers, and /health stays 200",
    ),
)
