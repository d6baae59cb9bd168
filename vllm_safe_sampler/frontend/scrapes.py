"""Reads the gauges from the engines at each scrape, since a healthy step sends nothing."""

import asyncio
import contextlib
from typing import TYPE_CHECKING

from starlette.types import ASGIApp, Receive, Scope, Send

from vllm_safe_sampler.frontend.engines import all_statuses

if TYPE_CHECKING:
    from vllm.v1.engine.async_llm import AsyncLLM

# An engine answers between steps. After this, the scrape gets the last reading.
PATIENCE_SECONDS = 1.0


class FreshGauges:
    def __init__(self, app: ASGIApp) -> None:
        self.app = app
        self._reading: asyncio.Task[None] | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and scope["path"].endswith("/metrics"):
            if self._reading is None or self._reading.done():
                self._reading = asyncio.create_task(_read(scope["app"].state.engine_client))
            await asyncio.wait([self._reading], timeout=PATIENCE_SECONDS)
        await self.app(scope, receive, send)


async def _read(llm: "AsyncLLM | None") -> None:
    if llm is not None:  # A render server has none.
        with contextlib.suppress(Exception):  # A dead engine's counters are still wanted.
            async with asyncio.timeout(60 * PATIENCE_SECONDS):  # A removed engine never answers.
                await all_statuses(llm)
