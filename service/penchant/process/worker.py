"""One server process: uvicorn, with a start and a stop that lose no request."""

import asyncio
import gc
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing import parent_process
from types import FrameType

import uvicorn
from fastapi import FastAPI

from penchant.http.app import build_app
from penchant.process.protocol import GuardedProtocol
from penchant.serving.service import Service
from penchant.serving.settings import Settings

EXIT_SECONDS = 3


def run_worker(settings: Settings, listener: socket.socket, on_ready: Callable[[], None]) -> None:
    with suppress(KeyboardInterrupt):
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # uvicorn raises it again once it has drained
        _Worker(build_app(settings, sealed=True), on_ready).run([listener])


class _Worker(uvicorn.Server):
    def __init__(self, app: FastAPI, on_ready: Callable[[], None]) -> None:
        service: Service = app.state.service
        self._service = service
        self._lifespan = app.router.lifespan_context(app)
        self._on_ready = on_ready
        self._protocol = partial(GuardedProtocol, read_timeout=service.settings.read_timeout)
        config = uvicorn.Config(
            app,
            interface="asgi3",
            lifespan="off",  # entered below, because uvicorn would turn a clear error into a traceback
            http=self._protocol,  # type: ignore[arg-type]
            ws="none",
            log_config=None,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=service.settings.keep_alive,
            timeout_graceful_shutdown=service.settings.shutdown_timeout,
        )
        super().__init__(config)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await self._lifespan.__aenter__()
        # A full collection would otherwise walk every imported library, and stall a request as it did.
        gc.collect()
        gc.freeze()
        await super().startup(sockets)
        self._on_ready()

    async def on_tick(self, counter: int) -> bool:
        supervisor = parent_process()
        return await super().on_tick(counter) or (supervisor is not None and not supervisor.is_alive())

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self._service.draining = True
        super().handle_exit(sig, frame)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Serve on, closing each connection after its next reply, while load balancers take notice."""
        self.server_state.lame_duck = True
        for connection in list(self.server_state.connections):
            connection.retire(within=0)
        if signal.SIGINT not in self._captured_signals:
            await asyncio.sleep(self._service.settings.shutdown_delay)
        await self._stop_listening(*sockets or [])
        if hasattr(signal, "alarm"):  # Python would wait for ever for a thread that is stuck in a kernel
            signal.alarm(self._service.settings.shutdown_timeout + EXIT_SECONDS)
        await super().shutdown()
        await self._lifespan.__aexit__(None, None, None)

    async def _stop_listening(self, listener: socket.socket) -> None:
        """Closing it would reset connections that wait to be accepted, and have sent their requests."""
        waiting = []
        with listener, listener.dup() as last:
            self.servers[0].close()
            listener.close()
            last.setblocking(False)
            with suppress(OSError):
                while True:
                    waiting.append(last.accept()[0])
        protocol = partial(self._protocol, self.config, self.server_state, {})
        for accepted in waiting:
            await asyncio.get_running_loop().connect_accepted_socket(protocol, accepted)
