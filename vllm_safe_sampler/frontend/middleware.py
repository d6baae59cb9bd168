"""Adds our mark to replies and our header to errors, on every HTTP route at once."""

import json
from collections.abc import Awaitable

from fastapi import FastAPI
from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from vllm_safe_sampler.attach import releases
from vllm_safe_sampler.contract.messages import MODEL_ERRORS
from vllm_safe_sampler.frontend.admission import bodies
from vllm_safe_sampler.frontend.reply import Reply, current_reply

_EVENT_DATA = b"data: "


def add_to(app: FastAPI) -> None:
    app.add_middleware(ReplyMiddleware)
    bodies.add_handlers(app)
    releases.provide_readiness_route(app)


class ReplyMiddleware:
    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        reply = Reply()
        token = current_reply.set(reply)
        try:
            await self.app(scope, receive, editing_send(scope, reply, send))
        finally:
            current_reply.reset(token)


def editing_send(scope: Scope, reply: Reply, send: Send) -> Send:
    held_start: Message | None = None
    in_body = is_event_stream = False

    # Not a coroutine: this is all that a chunk of a healthy stream pays.
    def forward(message: Message) -> Awaitable[None]:
        return send(message) if in_body and not reply.marks and not reply.error else edit(message)

    async def edit(message: Message) -> None:
        nonlocal held_start, in_body, is_event_stream
        if message["type"] == "http.response.start":
            headers = MutableHeaders(scope=message)
            is_event_stream = "event-stream" in headers.get("content-type", "")
            if message["status"] >= 400:
                if reply.error and not _another_replica_may_do(scope, reply.error.name):
                    headers["x-should-retry"] = "false"
            elif reply.marks and "json" in headers.get("content-type", ""):
                held_start = message  # Its length depends on the body.
                return
        elif held_start:
            message["body"] = _marked(message["body"], reply)
            MutableHeaders(scope=held_start)["content-length"] = str(len(message["body"]))
            await send(held_start)
            held_start = None
        elif is_event_stream and message.get("body"):
            lines = message["body"].split(b"\n")
            message["body"] = b"\n".join(_marked_event(line, reply) for line in lines)
        in_body = True
        await send(message)

    return forward


def _another_replica_may_do(scope: Scope, error_name: str) -> bool:
    canary = scope["app"].state.engine_client.safe_sampler_canary
    return error_name in MODEL_ERRORS and bool(canary.failing)


def _marked_event(line: bytes, reply: Reply) -> bytes:
    if not line.startswith(_EVENT_DATA + b"{"):
        return line
    return _EVENT_DATA + _marked(line.removeprefix(_EVENT_DATA), reply)


def _marked(document: bytes, reply: Reply) -> bytes:
    """Mark each choice, or the whole reply on a route that has none."""
    body = json.loads(document)
    if "choices" in body:
        for choice in body["choices"]:
            if mark := reply.mark(choice.get("index")):  # A transcription's has no index.
                choice["safe_sampler"] = mark
    elif isinstance(body.get("error"), dict):
        if reply.error:  # A route that translates another's stream may lose the message.
            body["error"]["message"] = str(reply.error)
    elif reply.marks:
        body.get("response", body)["safe_sampler"] = reply.mark()
    return json.dumps(body, separators=(",", ":")).encode()
