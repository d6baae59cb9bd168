"""Marks and headers on real HTTP replies, from routes that have no engine behind them."""

import json
from types import SimpleNamespace

import pytest
from starlette.applications import Starlette
from starlette.responses import JSONResponse, StreamingResponse
from starlette.routing import Route
from starlette.testclient import TestClient

from vllm_safe_sampler.frontend.middleware import ReplyMiddleware
from vllm_safe_sampler.frontend.reply import current_reply, number_choices

ONCE, TWICE = ({"repaired_steps": 0, "retries": count} for count in (1, 2))
CHOICES = {"choices": [{"index": 0}, {"index": 1}, {"index": 2}]}


def get(response, failing=(), **facts):
    async def route(request):
        vars(current_reply.get()).update(facts)
        return response

    app = Starlette(routes=[Route("/", route)])
    app.state.engine_client = SimpleNamespace(safe_sampler_canary=SimpleNamespace(failing=failing))
    app.add_middleware(ReplyMiddleware)
    return TestClient(app).get("/")


def marks(document):
    return [choice.get("safe_sampler") for choice in document["choices"]]


def test_a_healthy_reply_keeps_its_bytes():
    response = JSONResponse(CHOICES)
    assert get(response).content == response.body


def test_only_the_choice_that_was_hit_is_marked_and_the_length_is_right():
    reply = get(JSONResponse(CHOICES), marks={1: ONCE})
    assert marks(reply.json()) == [None, ONCE, None]
    assert int(reply.headers["content-length"]) == len(reply.content)


def test_beams_and_replies_without_numbered_choices_carry_the_total():
    both = {0: ONCE, 7: ONCE}
    assert marks(get(JSONResponse(CHOICES), marks=both, is_beam_search=True).json()) == [TWICE] * 3
    assert marks(get(JSONResponse({"choices": [{}]}), marks=both).json()) == [TWICE]
    assert get(JSONResponse({"text": "a"}), marks=both).json()["safe_sampler"] == TWICE


def test_a_stream_is_marked_and_its_users_text_stays_text():
    chunk = {"choices": [{"index": 0, "text": 'é\n\ndata: {"choices": []}\u2028'}]}
    events = [f"data: {json.dumps(chunk, ensure_ascii=False)}\n\n", "data: [DONE]\n\n"]
    reply = get(StreamingResponse(events, media_type="text/event-stream"), marks={0: ONCE})
    first, last, _ = reply.text.split("\n\n")
    (choice,) = json.loads(first.removeprefix("data: "))["choices"]
    assert (choice, last) == ({**chunk["choices"][0], "safe_sampler": ONCE}, "data: [DONE]")


@pytest.mark.parametrize(
    ("error", "failing", "header"),
    [
        ("invalid_logits", (), "false"),
        ("invalid_logits", {0}, None),
        ("no_allowed_token", {0}, "false"),
        (None, (), None),
    ],
)
def test_the_retry_header_follows_the_error_and_not_the_words_in_the_body(error, failing, header):
    response = JSONResponse({"error": {"message": "invalid_logits: a user's words"}}, 500)
    error = error and SimpleNamespace(name=error)
    assert get(response, failing, error=error).headers.get("x-should-retry") == header


def test_choices_are_numbered_in_the_order_of_asking_whatever_their_ids():
    from vllm_safe_sampler.frontend.reply import Reply

    token = current_reply.set(reply := Reply())
    for request_id in "z-10", "a", "m-beam-":
        number_choices(lambda *_: None, None, "prompt", SimpleNamespace(n=2), request_id)
    current_reply.reset(token)
    assert reply.first_choices == {"z-10": 0, "a": 2, "m-beam-": 4}
