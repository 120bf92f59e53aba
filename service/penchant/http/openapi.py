"""The OpenAPI document, which FastAPI derives from the routes, and the page that shows it."""

from collections.abc import Callable, Sequence
from functools import cache
from importlib.metadata import version
from importlib.util import find_spec
from inspect import Parameter, Signature
from pathlib import Path
from typing import Annotated, Any

from starlette.responses import FileResponse, HTMLResponse, Response

from penchant.http.auth import Access
from penchant.http.errors import Refusal
from penchant.http.routing import Call, Route, Router, json_response
from penchant.http.schemas import ErrorReply

PAGE = """<!doctype html>
<html lang="en"><meta charset="utf-8"><title>Penchant API</title>
<link rel="icon" href="data:,"><link rel="stylesheet" href="docs/swagger-ui.css">
<div id="page"></div>
<script src="docs/swagger-ui-bundle.js"></script><script src="docs/start.js"></script></html>"""
START = 'SwaggerUIBundle({url: "openapi.json", dom_id: "#page", validatorUrl: null});'
POLICY = "default-src 'self'; img-src 'self' data:; style-src 'self' 'unsafe-inline'; frame-ancestors 'none'"
ERRORS: dict[int | str, dict[str, Any]] = {
    "4XX": {"model": ErrorReply, "description": "The request must change: the message says how"},
    503: {"model": ErrorReply, "description": "Overload or a fault. Try again after `Retry-After` seconds"},
}


def documenting(routers: Sequence[Router], has_keys: bool) -> Router:
    router = Router()
    document = cache(_document)
    routes = tuple(route for each in routers for route in each.routes if route.reply)

    @router.get("/openapi.json", Access.OPEN)
    async def openapi(call: Call) -> Response:
        return json_response(document(routes, has_keys))

    @router.get("/docs", Access.OPEN)
    async def page(call: Call) -> Response:
        return HTMLResponse(PAGE, headers={"content-security-policy": POLICY})

    @router.get("/docs/{file}", Access.OPEN)
    async def asset(call: Call) -> Response:
        """Served from here, since a script from elsewhere could read every history."""
        name, package = call.params["file"], find_spec("fastapi_offline")
        if name == "start.js":
            return Response(START, media_type="text/javascript")
        if name not in ("swagger-ui.css", "swagger-ui-bundle.js") or not package or not package.origin:
            raise Refusal("unknown_path", "there is no such file")
        return FileResponse(Path(package.origin).with_name("static") / name)

    return router


def _document(routes: Sequence[Route], has_keys: bool) -> dict[str, Any]:
    from fastapi import Depends, FastAPI  # here, so that a server starts without paying for it
    from fastapi.security import HTTPBearer

    app = FastAPI(title="Penchant", version=version("penchant"))
    for route in routes:
        app.add_api_route(
            route.path,
            _declaration(route),
            methods=[route.method],
            name=route.handler.__name__,
            operation_id=route.handler.__name__,
            description=route.handler.__doc__,
            response_model=route.reply,
            responses=ERRORS,
            dependencies=[Depends(HTTPBearer())] if has_keys and route.access > Access.OPEN else [],
        )
    return app.openapi()


def _declaration(route: Route) -> Callable[[], None]:
    """A function with the signature from which FastAPI reads a route's inputs."""
    from fastapi import Path as InPath

    inputs: dict[str, Any] = dict.fromkeys(route.pattern.groupindex, Annotated[str, InPath(min_length=1)])
    if route.body:
        inputs["body"] = route.body

    def declared() -> None: ...

    declared.__signature__ = Signature(  # type: ignore[attr-defined]
        [Parameter(name, Parameter.KEYWORD_ONLY, annotation=kind) for name, kind in inputs.items()]
    )
    return declared
