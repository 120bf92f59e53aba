"""The service runs for as long as its application does."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from contextvars import Context
from typing import Any

from fastapi import FastAPI

from penchant.serving.service import Service


class Lifespan:
    def __init__(self, app: FastAPI, service: Service) -> None:
        self._app, self._service = app, service
        self._hooks = app.router.lifespan_context  # FastAPI's own, which calls `on_startup` and `on_shutdown`
        self._loop: asyncio.AbstractEventLoop | None = None  # on which the service's chores run
        self._starting = asyncio.Lock()

    @asynccontextmanager
    async def __call__(self, _: Any) -> AsyncIterator[Any]:
        await self.start()
        try:
            async with self._hooks(self._app) as state:
                yield state
        finally:
            await self._service.close()

    @property
    def started(self) -> bool:
        return self._loop is not None and not self._loop.is_closed()

    async def start(self) -> None:
        """Nothing tells a mounted application of its lifespan, so its first request calls this."""
        async with self._starting:
            if not self.started:
                await self._service.open()
                Context().run(self._service.start_chores)  # or they would belong to that request's trace
                self._loop = asyncio.get_running_loop()
