"""Each kind of fault in the README's table: how it is planted, and what is promised."""

import time
import uuid
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple

from vllm_safe_sampler.check.client import NUM_TOKENS, Engine, Prompt, Reply
from vllm_safe_sampler.check.reference import has_right_tokens, healthy_reply
from vllm_safe_sampler.check.results import NotPlantedError
from vllm_safe_sampler.contract.messages import INVALID_LOGITS, NO_ALLOWED_TOKEN

QUESTION = "The capital of France is"
OTHER_QUESTION = "1, 2, 3, 4,"
READINESS = "/health_generate"
READINESS_SECONDS = 60
NUM_ALLOWED_IDS = 1200
PACKED_EMBEDDING = "the model has no embedding with floating-point rows"
_PACKED_HEAD = "lm_head has no weight or scale in which NaN spoils {} logits"


class Observation(NamedTuple):
    happened: str
    held: bool


class Scene:
    """One engine, and what it answers while it is healthy."""

    def __init__(self, engine: Engine, has_tokenizer: bool, is_strict: bool) -> None:
        def ask(text: str) -> Reply:
            prompt: Prompt = text if has_tokenizer else list(text.encode())
            return healthy_reply(engine, prompt)

        self.engine, self.is_strict = engine, is_strict
        self.healthy, self.other = ask(QUESTION), ask(OTHER_QUESTION)
        self.prompt = self.healthy.prompt_ids
        # vLLM caches only whole blocks.
        num_tokens = min(engine.model.block_size + 1, engine.model.max_model_len - NUM_TOKENS)
        padding = (self.other.prompt_ids * num_tokens)[: max(0, num_tokens - len(self.prompt))]
        self.long = healthy_reply(engine, padding + self.prompt)

    def judge(self, reply: Reply, healthy: Reply, banned: Collection[int] = ()) -> Observation:
        if has_right_tokens(self.engine, reply, healthy, banned):
            return Observation(str(reply), True)
        return Observation(f"{reply} in place of {healthy}", False)


def one_off_nan(scene: Scene) -> Observation:
    engine, prompt, name = scene.engine, scene.long.prompt_ids, uuid.uuid4().hex
    order = {"request_id": name, "token_ids": sorted(set(prompt)), "value": "nan", "once": True}
    with engine.fault("spoil_prompt", PACKED_EMBEDDING, **order):
        struck = engine.complete(prompt, request_id=name, cache_salt=name)
    later = engine.complete(prompt, cache_salt=name)
    first, second = scene.judge(struck, scene.long), scene.judge(later, scene.long)
    was_recomputed = struck.mark.get("retries", 0) > 0 and not struck.mark.get("repaired_steps")
    return Observation(
        f"{first.happened}\nThe same prompt again: {second.happened}",
        # The later request is marked only if it has met NaN in the prefix cache.
        first.held and was_recomputed and second.held and not later.mark,
    )


def overflow(scene: Scene) -> Observation:
    engine, other, name = scene.engine, scene.other, uuid.uuid4().hex
    own_tokens = sorted(set(scene.prompt) - {*other.prompt_ids, *other.token_ids})
    if not own_tokens:
        raise NotPlantedError("the tokenizer gives two different prompts the same tokens")
    order = {"request_id": name, "token_ids": own_tokens, "value": "inf", "once": False}
    with engine.fault("spoil_prompt", PACKED_EMBEDDING, **order):
        pool = ThreadPoolExecutor()
        beside = pool.submit(engine.complete, other.prompt_ids)
        pool.shutdown(wait=False)  # So that Ctrl-C does not wait for a reply.
        struck = engine.complete(scene.prompt, request_id=name)
        neighbour = beside.result()
    happened, held = scene.judge(neighbour, other)
    hint = "--dtype" if engine.model.dtype == "float16" else ""
    return Observation(
        f"{struck}\nA request beside it: {happened}",
        struck.is_error(500, INVALID_LOGITS, hint) and held,
    )


def few_nan_weights(scene: Scene) -> Observation:
    # With tied weights, NaN in the row of one of the prompt's tokens would ruin the whole pass.
    logprobs = scene.healthy.top_logprobs[0]
    likeliest = max(logprobs.keys() - set(scene.prompt), key=logprobs.__getitem__, default=None)
    if likeliest is None:
        raise NotPlantedError("every likely token is in the prompt")
    why_not = _PACKED_HEAD.format("only a few")
    with scene.engine.fault("spoil_few_logits", why_not, token_id=likeliest) as ranks:
        reply = scene.engine.complete(scene.prompt)
    if scene.is_strict:
        return Observation(str(reply), reply.is_error(500, INVALID_LOGITS))
    banned = {token for spoiled in ranks for token in spoiled}
    happened, held = scene.judge(reply, scene.healthy, banned)
    is_told = reply.mark.get("repaired_steps", 0) > 0
    if held and not is_told:
        happened += f", with no word of a repair, in place of {scene.healthy}"
    return Observation(happened, held and is_told)


def all_tokens_banned(scene: Scene) -> Observation:
    only = scene.prompt[-1:]
    reply = scene.engine.complete(
        scene.prompt, allowed_token_ids=only, stop_token_ids=only, min_tokens=NUM_TOKENS
    )
    held = reply.is_error(400, NO_ALLOWED_TOKEN, "allowed_token_ids", "min_tokens")
    return Observation(str(reply), held)


def every_answer_nan(scene: Scene) -> Observation:
    fault = scene.engine.fault("spoil_all_logits", _PACKED_HEAD.format("all"))
    return watch_readiness(
        scene.engine, fault, lambda: scene.engine.complete(scene.prompt), INVALID_LOGITS
    )


def watch_readiness(
    engine: Engine, fault: AbstractContextManager[object], ask: Callable[[], Reply], error: str
) -> Observation:
    # The canaries of an earlier fault may still be running.
    before = _wait_for_readiness(engine, leaving=503)
    with fault:
        reply = ask()
        failed = reply.is_error(500, error)
        # Only that error starts the canaries, so without it there is nothing to wait for.
        during = _wait_for_readiness(engine, leaving=200) if failed else engine.status(READINESS)
        liveness = engine.status("/health")
    after = _wait_for_readiness(engine, leaving=503)
    return Observation(
        f"{reply}\n{READINESS} is {before} before, {during} during and {after} after the fault. "
        f"/health is {liveness} during it.",
        failed and (before, during, after, liveness) == (200, 503, 200, 200),
    )


def too_many_allowed_ids(scene: Scene) -> Observation:
    engine = scene.engine
    token_ids = [index % engine.model.vocab_size for index in range(NUM_ALLOWED_IDS)]
    reply = engine.complete(scene.prompt, allowed_token_ids=token_ids)
    following = engine.complete(scene.prompt)
    if following.status != 200 and engine.status("/health") != 200:
        return Observation(f"{reply}\nThe engine is dead.", False)
    happened, held = scene.judge(following, scene.healthy)
    return Observation(
        f"{reply}\nThe next request: {happened}", reply.is_error(400, "allowed_token_ids") and held
    )


def _wait_for_readiness(engine: Engine, leaving: int) -> int | None:
    deadline = time.monotonic() + READINESS_SECONDS
    while (status := engine.status(READINESS)) == leaving and time.monotonic() < deadline:
        time.sleep(0.2)
    return status


@dataclass(frozen=True)
class Fault:
    title: str
    run: Callable[[Any], Observation]  # Takes the scene of its kind of model.
    promise: str
    strict_promise: str | None = None


# The last one kills stock vLLM's engine.
FAULTS = (
    Fault(
        "A one-off NaN in a kernel",
        one_off_nan,
        "recomputed: the right tokens, and the reply says so. The prefix cache stays clean",
    ),
    Fault(
        "A prompt overflows",
        overflow,
        f"500 {INVALID_LOGITS}, suggesting a wider --dtype in float16. Other requests go on",
    ),
    Fault(
        "A few NaN weights in lm_head",
        few_nan_weights,
        "those tokens are banned, and the reply says so",
        f"500 {INVALID_LOGITS}: policy strict repairs nothing",
    ),
    Fault("Constraints ban every token", all_tokens_banned, f"400 {NO_ALLOWED_TOKEN}, naming them"),
    Fault(
        "Every answer is NaN",
        every_answer_nan,
        f"500 {INVALID_LOGITS}. {READINESS} is 503 until it recovers, and /health stays 200",
    ),
    Fault(
        f"{NUM_ALLOWED_IDS:,} allowed_token_ids",
        too_many_allowed_ids,
        "400, naming the parameter. The engine lives",
    ),
)
