"""Reads the gauges from the engines at each scrape, since a healthy step sends nothing."""

import asyncio
import contextlib

from starlette.applications import Starlette
from starlette.types import ASGIApp, Receive, Scope, Send

from vllm_safe_sampler.frontend.engines import all_statuses

# An engine answers between steps. After this, the scrape gets the last reading.
PATIENCE_SECONDS = 1.0


class FreshGauges:
    def __init__(self, app: ASGIApp) -> None:
        self.app = app
        self._reading: asyncio.Task[None] | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and scope["path"].endswith("/metrics"):
            if self._reading is None or self._reading.done():
                self._reading = asyncio.create_task(_read(scope["app"]))
            await asyncio.wait([self._reading], timeout=PATIENCE_SECONDS)
        await self.app(scope, receive, send)


async def _read(app: Starlette) -> None:
    # The other metrics are still wanted from a server whose engine is dead, or which has none.
    with contextlib.suppress(Exception):
        async with asyncio.timeout(60 * PATIENCE_SECONDS):  # A removed engine never answers.
            await all_statuses(app.state.engine_client)
