"""Requests of mixed kinds, ordinary and odd, for measuring audits."""

import argparse
import inspect
import json
import textwrap
from pydoc_data.topics import topics

_MANUAL = " ".join(" ".join(topics.values()).split())
_CODE = "".join(map(inspect.getsource, (argparse, json.encoder, textwrap)))
_SHARED = "You are the help desk of a small railway. Answer briefly, and never promise a refund. "
_PEOPLE = ("Mara", "the old ferryman", "a night nurse", "Captain Iwu", "my neighbour", "Tomas")
_PLACES = ("Lisbon", "the harbour", "a mountain hut", "the library", "Nairobi", "a wheat farm")
_THINGS = ("a lost key", "three letters", "a broken clock", "an orange cat", "a map", "a violin")
_TASKS = ("Go on with this story.", "Summarise this.", "Who is this about?", "Ask about this.")
_SCHEMA = {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}


def _excerpt(rng, text):
    start = rng.randrange(len(text) - 600)
    return text[start : start + rng.randrange(200, 600)]


def _story(rng):
    (one, other), (here, there) = rng.sample(_PEOPLE, 2), rng.sample(_PLACES, 2)
    return (
        f"In {rng.randrange(1850, 2020)}, {one} left {here} with {rng.choice(_THINGS)}. The road "
        f"to {there} took {rng.randrange(2, 30)} days, and it rained on most of them. There "
        f"{other} was waiting, and had been looking for {rng.choice(_THINGS)} since the spring."
    )


def _chat(rng):
    return f"{_SHARED}\nUser: {_story(rng)} {rng.choice(_TASKS)}\nAssistant:"


def _ordinary_prompt(rng):
    makers = _story, _chat, lambda rng: _excerpt(rng, _MANUAL), lambda rng: _excerpt(rng, _CODE)
    return rng.choice(makers)(rng)


def ordinary(rng):
    """The body of a completion request."""
    sampling = rng.choice(
        [
            {"temperature": 0},
            {"temperature": 1},
            {"temperature": 0.7, "top_p": 0.9},
            {"temperature": 0.8, "top_k": 40, "repetition_penalty": 1.2},
        ]
    )
    length = {"max_tokens": rng.randrange(16, 49), "ignore_eos": True}
    return {"prompt": _ordinary_prompt(rng), "seed": rng.randrange(2**31), **length, **sampling}


def odd(rng, vocab_size):
    """What a client might try who wants to cause a mismatch."""

    def tokens(count):
        return rng.choices(range(vocab_size), k=count)

    return ordinary(rng) | rng.choice(
        [
            {"prompt": tokens(rng.randrange(2, 200))},
            {"prompt": tokens(1) * rng.randrange(20, 400)},
            {"prompt": tokens(rng.randrange(2, 5)) * rng.randrange(10, 100)},
            {"prompt": rng.choice(["\n", " ", "!", "0", "\u200b", "\U0001f600"]) * 120},
            {"prompt": tokens(1)},
            {"max_tokens": 1},
            {"max_tokens": 3, "logprobs": 2},
            {"temperature": 2, "top_p": 1, "top_k": -1},
            {"logit_bias": {str(*tokens(1)): 100}},
            {"allowed_token_ids": tokens(3)},
            {"frequency_penalty": -2, "presence_penalty": -2},
            {"structured_outputs": {"json": _SCHEMA}, "ignore_eos": False},
            {"stop": ["e ", "."]},
        ]
    )


def mixed(rng, vocab_size):
    return odd(rng, vocab_size) if rng.random() < 0.4 else ordinary(rng)
