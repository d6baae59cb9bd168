"""A WebSocket route that generates as `/v1/realtime` does, which takes only speech models."""

import uuid

from starlette.websockets import WebSocket
from vllm import SamplingParams


class SocketRoute:
    def __init__(self, app):
        self.app = app

    async def __call__(self, scope, receive, send):
        if scope["type"] != "websocket":
            return await self.app(scope, receive, send)
        socket = WebSocket(scope, receive, send)
        await socket.accept()
        prompt = {"type": "token", "prompt_token_ids": await socket.receive_json()}
        params = SamplingParams(temperature=0, max_tokens=4)
        engine = scope["app"].state.engine_client
        try:
            outputs = [output async for output in engine.generate(prompt, params, uuid.uuid4().hex)]
            await socket.send_json(list(outputs[-1].outputs[0].token_ids))
        except Exception as error:
            await socket.send_json(str(error))
        await socket.close()
