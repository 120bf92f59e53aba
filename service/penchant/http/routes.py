"""The classes and dependencies with which Penchant's own routes are declared."""

from collections.abc import Callable, Coroutine, Iterable
from functools import cached_property
from typing import Annotated, Any
from urllib.parse import unquote

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.routing import APIRoute
from fastapi.security import HTTPBearer
from pydantic import AfterValidator, Field
from starlette.convertors import PathConvertor, register_url_convertor
from starlette.requests import HTTPConnection
from starlette.routing import Match
from starlette.types import Receive, Scope, Send

from penchant.http.auth import Access
from penchant.http.bodies import media_type, not_json
from penchant.http.exchange import EXCHANGE, Exchange
from penchant.http.replies import ErrorReply
from penchant.http.schemas import parse
from penchant.records.ids import check_id
from penchant.serving.service import Service

ERRORS: dict[int | str, dict[str, Any]] = {
    "4XX": {"model": ErrorReply, "description": "The request must change: the message says how"},
    503: {"model": ErrorReply, "description": "Overload or a fault. Try again after `Retry-After` seconds"},
}


class RequireKey(HTTPBearer):
    def __init__(self, access: Access) -> None:
        super().__init__(scheme_name="HTTPBearer")
        self.access = access

    async def __call__(self, request: HTTPConnection) -> None:
        request.scope[EXCHANGE].check_key(self.access)


async def _exchange(request: HTTPConnection) -> Exchange:
    return request.scope[EXCHANGE]


async def _service(request: HTTPConnection) -> Service:
    return request.app.state.service


async def _nothing() -> None:
    pass


def _encoded_path(scope: Scope) -> str:
    """As it was sent, where an id's own "/" may be %2F, unless middleware has rewritten it since."""
    sent = (scope.get("raw_path") or b"").decode("latin-1")
    decoded = unquote(sent), unquote(unquote(sent))  # Starlette's test client decodes twice
    return sent if scope["path"] in decoded else scope["path"].replace("%", "%25")


def _decoded_id(sent: str) -> str:
    try:
        return check_id(unquote(sent, errors="strict"))
    except UnicodeError:
        raise ValueError("percent-encode it as UTF-8") from None


class _IdInPath(PathConvertor):
    # An id may hold a "/", but DELETE /v1/users/7/history must not "delete" the user 7/history.
    regex = "[^/]*|.*(?<!/history)"


register_url_convertor("penchant_id", _IdInPath())

SCORING_KEY = Depends(RequireKey(Access.SCORE))
FULL_KEY = Depends(RequireKey(Access.FULL))
FULL_KEY_FIELDS = ("explain", "record")  # with these, a scoring route reads or writes a history
CurrentExchange = Annotated[Exchange, Depends(_exchange)]
CurrentService = Annotated[Service, Depends(_service)]
# For a path's {name:penchant_id}, which arrives still percent-encoded.
PathId = Annotated[str, Field(min_length=1), AfterValidator(_decoded_id)]


class _ParsedRequest(Request):
    """Hands FastAPI a body that is validated already."""

    parsed: Any

    async def body(self) -> bytes:
        return self.scope[EXCHANGE].body

    async def json(self) -> Any:
        return self.parsed


class GuardedRoute(APIRoute):
    """Checks the key before it reads the body, and the body's limits before it validates the body.
    FastAPI alone would first read and parse a body of any size, from anyone."""

    def matches(self, scope: Scope) -> tuple[Match, Scope]:
        if ":penchant_id}" in self.path:
            scope = {**scope, "path": _encoded_path(scope)}
        return super().matches(scope)

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handler = super().get_route_handler()

        async def guarded(request: Request) -> Response:
            request, exchange = _ParsedRequest(request.scope, request.receive), request.scope[EXCHANGE]
            exchange.overridden = overridden = {
                key.access: key.access in self._needed_access
                for key in request.app.dependency_overrides
                if isinstance(key, RequireKey)
            }
            request.parsed = body = await self.admit(exchange)
            if Access.FULL in overridden and any(getattr(body, field, False) for field in FULL_KEY_FIELDS):
                await self._check_full_key(request)
                overridden[Access.FULL] = True
            return await handler(request)

        return guarded

    async def _check_full_key(self, request: Request) -> None:
        """FastAPI runs a dependency only for a route, so this makes one that does nothing else."""
        route = APIRoute(
            self.path, _nothing, dependencies=[FULL_KEY], dependency_overrides_provider=request.app
        )
        await route.get_route_handler()(request)

    async def admit(self, exchange: Exchange) -> Any:
        """The body as the route's schema, if it has one."""
        for access in self._needed_access:
            exchange.require(access)
        if self.body_field and media_type(exchange.headers) != b"application/json":
            raise not_json()
        if exchange.scope["method"] == "POST":
            await exchange.read_body()
        schema: Any = self.body_field and self.body_field.field_info.annotation
        return schema and parse(schema, exchange.body, exchange.service.settings)

    @cached_property
    def _needed_access(self) -> list[Access]:
        return [
            each.dependency.access for each in self.dependencies if isinstance(each.dependency, RequireKey)
        ]


class HotRoute(GuardedRoute):
    """A POST route that skips FastAPI's dependency solver, which costs a small request about 30 µs.

    It does so only while the solver would do nothing but check a key and hand over the exchange. Any other
    dependency, any override and any query string send a request down the ordinary path. The function takes
    `exchange`, `body`, its path's parameters and query parameters with defaults, and returns a `Response`.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._understood = [
            each
            for each in self.dependant.dependencies
            if each.call is _exchange or isinstance(each.call, RequireKey)
        ]

    async def handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        if (
            scope["method"] != "POST"
            or scope["query_string"]
            or scope["app"].dependency_overrides
            or self.dependant.dependencies != self._understood
        ):
            await super().handle(scope, receive, send)
            return
        exchange = scope[EXCHANGE]
        arguments = {name: scope["path_params"][name] for name in self.param_convertors}
        if (body := await self.admit(exchange)) is not None:
            arguments["body"] = body
        response = await self.endpoint(exchange=exchange, **arguments)
        await response(scope, receive, send)


def put_hot_routes_first(app: FastAPI, declared: Iterable[Any]) -> list[Any]:
    """Give the application hot routes of its own, which know its overrides."""
    others, app.router.routes = app.router.routes, []
    kept = "methods", "dependencies", "response_model", "responses", "tags", "openapi_extra"
    for route in declared:
        options = {name: getattr(route, name) for name in kept} | {"operation_id": route.name}
        app.router.add_api_route(route.path, route.endpoint, route_class_override=HotRoute, **options)
    hot_routes, app.router.routes = app.router.routes, app.router.routes + others
    return hot_routes


def new_router(tag: str, **options: Any) -> APIRouter:
    """Operations are named after their functions, and so are the methods of generated clients."""
    return APIRouter(
        tags=[tag],
        route_class=GuardedRoute,
        responses=ERRORS,
        generate_unique_id_function=lambda route: route.name,
        **options,
    )
