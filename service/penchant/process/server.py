"""Start a server from its settings."""

import logging
import os
import socket
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from penchant.errors import UserError
from penchant.http.auth import Guard
from penchant.process.log_format import configure_logging
from penchant.process.supervisor import supervise
from penchant.process.worker import run_worker
from penchant.serving.settings import Settings, is_service_link
from penchant.serving.traffic_split import with_default_model

log = logging.getLogger(__name__)

OPEN_FILES = 65_536


def serve(settings: Settings, on_ready: Callable[[str], None] | None = None) -> None:
    """Serve until SIGTERM or Ctrl-C. `on_ready` gets the server's URL."""
    configure_logging(settings.log_format, settings.log_level)
    Guard(settings)  # refuses unsafe settings before any port is open
    if is_service_link(link := os.environ.get("PENCHANT_PORT")):
        log.warning(
            "ignoring PENCHANT_PORT=%s, which Kubernetes sets for a Service named penchant. "
            "Set enableServiceLinks: false in the pod, or set PENCHANT_PORT yourself",
            link,
        )
    _allow_open_files()
    with _bind(settings) as listener:
        host = f"[{settings.host}]" if ":" in settings.host else settings.host
        announce = partial(_announce, f"http://{host}:{listener.getsockname()[1]}", on_ready)
        run = run_worker if settings.workers == 1 else supervise
        run(with_default_model(settings), listener, announce)


def _allow_open_files() -> None:
    """At the usual soft limit of 1,024, idle connections would lock other callers out."""
    with suppress(ImportError, ValueError, OSError):  # Windows has no such limit, and macOS may refuse
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, OPEN_FILES)), hard))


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
