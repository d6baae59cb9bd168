"""Every route names an error, and tells of a retry."""

import json
import re
import time

import httpx
import pytest
from websockets.sync.client import connect

from scripts.harness.server import wait_until
from scripts.harness.tiny import POISON
from tests.support.replies import RETRIED, mark

pytestmark = pytest.mark.engine


def route_bodies(text):
    chat = {"messages": [{"role": "user", "content": text}], "max_tokens": 3}
    tokens = [ord(character) - 32 for character in text]
    return {
        "/v1/completions": {"prompt": text, "max_tokens": 3},
        "/v1/chat/completions": chat,
        "/v1/messages": chat,
        "/v1/responses": {"input": text, "max_output_tokens": 3},
        "/inference/v1/generate": {"token_ids": tokens, "sampling_params": {"max_tokens": 3}},
        "/v1/chat/completions/batch": {**chat, "messages": [chat["messages"]]},
        "/generative_scoring": {"query": text, "items": ["a"], "label_token_ids": [5, 6]},
    }


ROUTES = [(route, False) for route in route_bodies("")]
ROUTES += [(route, True) for route in list(route_bodies(""))[:5]]


def post(server, route, stream, text):
    body = {"model": "tiny", **route_bodies(text)[route], **({"stream": True} if stream else {})}
    try:
        reply = server.http.post(route, json=body)
    except httpx.RemoteProtocolError:
        pytest.fail("the stream broke off")
    events = [line[6:] for line in reply.text.split("\n") if line.startswith("data: {")]
    return reply, [json.loads(it) for it in events] if stream else [reply.json()]


@pytest.mark.parametrize(("route", "stream"), ROUTES)
def test_every_route_names_the_error(server, route, stream):
    reply, documents = post(server, route, stream, "hi" + POISON)
    assert "invalid_logits: " in json.dumps(documents[-1])
    assert "error" in documents[-1] or documents[-1]["type"] == "error"
    assert reply.status_code == (200 if stream else 500)
    assert stream or reply.headers["x-should-retry"] == "false"


@pytest.mark.parametrize(("route", "stream"), ROUTES)
def test_every_route_tells_of_a_retry(server, route, stream):
    with server.fault("attention", steps=[0]):
        reply, documents = post(server, route, stream, "hi")
    assert reply.status_code == 200
    last = documents[-1]
    assert (last.get("choices") or [last.get("response", last)])[0].get("safe_sampler") == RETRIED


def test_background_response_fails_rather_than_hangs(server):
    responses = server.openai.responses
    started = responses.create(model="tiny", input=POISON, max_output_tokens=2, background=True)
    wait_until(lambda: responses.retrieve(started.id).status != "queued")
    response = responses.retrieve(started.id)
    assert response.status == "failed"
    assert response.error.message.startswith("invalid_logits")
    time.sleep(1.5)  # For the canary that it has started.
    with server.fault("attention", steps=[0]):
        healed = responses.create(model="tiny", input="hi", max_output_tokens=2, background=True)
        wait_until(lambda: responses.retrieve(healed.id).status != "queued")
    assert mark(responses.retrieve(healed.id)) == RETRIED


def test_a_background_stream_is_marked_when_it_is_read_again(server):
    responses = server.openai.responses
    options = {"model": "tiny", "max_output_tokens": 2, "background": True, "stream": True}
    with server.fault("attention", steps=[0]):
        *_, last = responses.create(input="hi", **options)
    *_, again = responses.retrieve(last.response.id, stream=True)
    assert mark(again.response) == mark(responses.retrieve(last.response.id)) == RETRIED


def test_a_websocket_cannot_carry_the_mark_so_damage_ends_its_request(server, tiny_llama):
    def generate():
        with connect(server.url.replace("http", "ws"), proxy=None) as socket:
            socket.send(json.dumps(tiny_llama.encode("hello")))
            return json.loads(socket.recv())

    with server.fault("logit", step=1, token=9):
        assert generate() == tiny_llama.greedy("hello", 4)
    with server.fault("head", rows=[9]):
        assert re.match("invalid_logits: .*a few NaN logits.*could not say so", generate())
        assert mark(server.complete("hello"))["repaired_steps"] == 6
