"""Start a server from its settings."""

import logging
import os
import signal
import socket
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

import uvicorn
from uvicorn.config import STARTUP_FAILURE
from uvicorn.supervisors.multiprocess import Multiprocess

from penchant.api import metrics, openapi, probes, routes
from penchant.api.access import Guard
from penchant.api.connection import Connection
from penchant.api.gateway import Gateway
from penchant.api.log_format import configure_logging
from penchant.api.routing import Router
from penchant.api.service import Service
from penchant.api.settings import Settings
from penchant.errors import UserError

log = logging.getLogger(__name__)

ROUTERS = [routes.router, probes.router]
BACKLOG = 2048
WORKER_SILENCE_SECONDS = 60  # compiling a kernel can hold the interpreter for longer than uvicorn's 5


def serve(
    settings: Settings, on_ready: Callable[[str], None] | None = None, routers: Sequence[Router] = ()
) -> None:
    """Serve until SIGTERM or Ctrl-C. `on_ready` gets the server's URL; `routers` go before the usual ones."""
    configure_logging(settings.log_format, settings.log_level)
    Guard(settings)  # refuses unsafe settings before any port is open
    # Uvicorn raises the signal again once it has drained. This makes that an orderly exit.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with _bind(settings) as listener, suppress(KeyboardInterrupt):
        host = f"[{settings.host}]" if ":" in settings.host else settings.host
        announce = partial(_announce, f"http://{host}:{listener.getsockname()[1]}", on_ready)
        config = uvicorn.Config(
            partial(_application if settings.workers == 1 else _worker_application, settings, routers),
            factory=True,
            interface="asgi3",
            lifespan="on",
            http=partial(Connection, read_timeout=settings.read_timeout),  # type: ignore[arg-type]
            ws="none",
            workers=settings.workers,
            backlog=BACKLOG,
            log_config=None,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=settings.keep_alive,
            timeout_lame_duck=settings.shutdown_delay,
            timeout_graceful_shutdown=settings.shutdown_timeout,
            timeout_worker_healthcheck=WORKER_SILENCE_SECONDS,
        )
        if settings.workers == 1:
            _Alone(config, announce).run([listener])
        else:
            _supervise(config, listener, announce)


def _application(settings: Settings, routers: Sequence[Router]) -> Gateway:
    guard, routers = Guard(settings), [*routers, *ROUTERS]
    return Gateway(Service(settings), guard, [*routers, openapi.documenting(routers, guard.has_keys)])


def _worker_application(settings: Settings, routers: Sequence[Router]) -> Gateway:
    configure_logging(settings.log_format, settings.log_level)
    try:
        return _application(settings, routers)
    except UserError as error:
        log.error("%s", error)
        sys.exit(STARTUP_FAILURE)


class _Alone(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, announce: Callable[[], None]) -> None:
        super().__init__(config)
        self._announce = announce

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._announce()


class _Supervisor(Multiprocess):
    announce: Callable[[], None] | None

    def keep_subprocess_alive(self) -> None:
        super().keep_subprocess_alive()
        if self.announce and not self.should_exit.is_set() and all(w.is_ready() for w in self.processes):
            self.announce()
            self.announce = None


def _supervise(config: uvicorn.Config, listener: socket.socket, announce: Callable[[], None]) -> None:
    with tempfile.TemporaryDirectory(prefix="penchant-metrics-") as folder:
        os.environ[metrics.SHARED_FOLDER] = folder
        supervisor = _Supervisor(config, [listener])
        supervisor.announce = announce
        supervisor.run()
    if any(worker.exitcode == STARTUP_FAILURE for worker in supervisor.processes):
        raise UserError("a worker could not start, for the reason logged above")


def _bind(settings: Settings) -> socket.socket:
    """Bound now, so that a taken port is reported at once, but listening only when models are ready."""
    listener = socket.socket(
        socket.AF_INET6 if ":" in settings.host else socket.AF_INET, proto=socket.IPPROTO_TCP
    )
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((settings.host, settings.port))
    except OSError as error:
        listener.close()
        raise UserError(
            f"cannot listen on {settings.host} port {settings.port}: {error.strerror}. "
            "Choose another --port or --host"
        ) from None
    return listener


def _announce(url: str, on_ready: Callable[[str], None] | None) -> None:
    log.info("listening on %s", url)
    if on_ready:
        on_ready(url)
