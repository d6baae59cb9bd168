"""The healthy model's answers, and whether a reply agrees with them up to rounding."""

import math
from collections.abc import Collection

from vllm_safe_sampler.check.client import NUM_TOKENS, Engine, Prompt, Reply
from vllm_safe_sampler.check.options import NUM_LOGPROBS
from vllm_safe_sampler.check.results import DrillError

# How far below the best a token's logprob may be. Rounding varies with the batch and with what
# is cached, and in bfloat16 one step of a logit near 32 is 0.25.
FLOAT32_TOLERANCE, TOLERANCE = 0.02, 1.0


def healthy_reply(engine: Engine, prompt: Prompt, num_tokens: int = NUM_TOKENS) -> Reply:
    reply = engine.complete(prompt, max_tokens=num_tokens, logprobs=NUM_LOGPROBS)
    if reply.status in (404, 501):
        raise DrillError("this model does not serve /v1/completions, which the drill needs")
    if reply.status != 200 or reply.mark:
        raise DrillError(f"with no fault planted, a request got {reply}")
    return reply


def has_right_tokens(
    engine: Engine, reply: Reply, healthy: Reply, banned: Collection[int] = ()
) -> bool:
    """Whether each token is the model's best but for `banned`. No fault may be planted now."""
    if reply.status != 200 or len(reply.token_ids) != len(healthy.token_ids):
        return False
    tolerance = FLOAT32_TOLERANCE if engine.model.is_exact else TOLERANCE
    expected = list(zip(healthy.token_ids, healthy.top_logprobs, strict=True))
    for position, token in enumerate(reply.token_ids):
        if not expected:  # The reply has taken another path, so ask what follows on that one.
            prompt = reply.prompt_ids + reply.token_ids[:position]
            rest = healthy_reply(engine, prompt, len(reply.token_ids) - position)
            expected = list(zip(rest.token_ids, rest.top_logprobs, strict=True))
        best, logprobs = expected.pop(0)
        if token in banned:
            return False
        if token != best:
            if not is_near_best(token, logprobs, banned, tolerance):
                return False
            expected = []
    return True


def is_near_best(
    token: int, logprobs: dict[int, float], banned: Collection[int], tolerance: float
) -> bool:
    allowed = {other: logprob for other, logprob in logprobs.items() if other not in banned}
    return token in allowed and math.isclose(
        allowed[token], max(allowed.values()), abs_tol=tolerance
    )
