"""`create_app`: Penchant as a FastAPI application."""

from importlib.metadata import version
from typing import Any

from fastapi import FastAPI

from penchant.http import console, docs, health, items, v1, v2
from penchant.http.auth import Guard
from penchant.http.errors import EXCEPTION_HANDLERS
from penchant.http.lifespan import Lifespan
from penchant.http.middleware import ExchangeMiddleware
from penchant.http.routes import put_hot_routes_first
from penchant.serving.service import Service
from penchant.serving.settings import Settings
from penchant.serving.traffic_split import with_default_model


def create_app(**settings: Any) -> FastAPI:
    """Load the models, and return the application that `penchant serve` runs.

    Keywords are that command's flags, such as `models` and `store`. The rest come from PENCHANT_<FLAG>.
    """
    return build_app(with_default_model(Settings.from_environment(**settings)))


def build_app(settings: Settings, sealed: bool = False) -> FastAPI:
    """Nobody adds to a `sealed` application, so its hot routes may skip the router and the error handlers."""
    guard = Guard(settings)
    app = FastAPI(
        title="Penchant",
        version=version("penchant"),
        exception_handlers=EXCEPTION_HANDLERS,
        redirect_slashes=False,
        docs_url=None,  # FastAPI's own pages load scripts from another site
        redoc_url=None,
        # Its checks cost each request 5 µs, and OpenTelemetry's own instrumentation does not need it.
        telemetry={"tracing": False, "metrics": False, "logs": False},
    )
    service = app.state.service = Service(settings)
    lifespan = app.router.lifespan_context = Lifespan(app, service)
    hot_routes = put_hot_routes_first(app, [*v1.hot.routes, *v2.hot.routes])
    shortcuts = {route.path: route for route in hot_routes if sealed and not route.param_convertors}
    app.add_middleware(ExchangeMiddleware, service, guard, lifespan, shortcuts)
    for router in (health.router, v1.router, items.router, v2.router, console.router, docs.router):
        app.include_router(router)
    if not guard.has_keys:
        docs.leave_out_keys(app)
    return app
