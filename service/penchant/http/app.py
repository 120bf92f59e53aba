"""`create_app`: Penchant as a FastAPI application."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI

from penchant.http import console, docs, health, items, v1, v2
from penchant.http.auth import Guard
from penchant.http.errors import EXCEPTION_HANDLERS
from penchant.http.middleware import ExchangeMiddleware
from penchant.serving.service import Service
from penchant.serving.settings import Settings
from penchant.serving.traffic_split import with_default_model


def create_app(**settings: Any) -> FastAPI:
    """Load the models, and return the application that `penchant serve` runs.

    Keywords are that command's flags, such as `models` and `store`. The rest come from PENCHANT_<FLAG>.
    """
    return build_app(with_default_model(Settings.from_environment(**settings)))


def build_app(settings: Settings) -> FastAPI:
    guard = Guard(settings)
    app = FastAPI(
        title="Penchant",
        version=version("penchant"),
        lifespan=_lifespan,
        exception_handlers=EXCEPTION_HANDLERS,
        redirect_slashes=False,
        docs_url=None,  # FastAPI's own pages load scripts from another site
        redoc_url=None,
        # Its checks cost each request 5 µs, and OpenTelemetry's own instrumentation does not need it.
        telemetry={"tracing": False, "metrics": False, "logs": False},
    )
    app.state.service = Service(settings)
    app.add_middleware(ExchangeMiddleware, service=app.state.service, guard=guard, hot_routes=v1.hot.routes)
    # Added directly and first, because `include_router` would run them as ordinary routes.
    app.router.routes[:0] = [*v1.hot.routes, *v2.hot.routes]
    for router in (health.router, v1.router, items.router, v2.router, console.router, docs.router):
        app.include_router(router)
    if not guard.has_keys:
        docs.leave_out_keys(app)
    return app


@asynccontextmanager
async def _lifespan(app: FastAPI) -> AsyncIterator[None]:
    service: Service = app.state.service
    await service.open()
    service.start_chores()
    try:
        yield
    finally:
        await service.close()
