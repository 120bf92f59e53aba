"""Routes, and what a handler is given.

    router = Router()

    @router.post("/v1/things/{name}", Access.SCORE, body=ThingRequest, reply=ThingReply)
    async def thing(call: Call) -> Response:
        return json_response({"name": call.params["name"], "size": call.parsed.size})

A router listed in `server.ROUTERS` gets the keys, limits, errors and metrics of `gateway`, and its place in
the OpenAPI document. To score, await `call.service.scorer.answer(request, call)`.
"""

import re
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from functools import partialmethod
from typing import Any

import orjson
from pydantic import BaseModel
from starlette.responses import Response
from starlette.routing import compile_path
from starlette.types import Receive

from penchant.http.auth import Access, Headers
from penchant.serving.scoring import Caller
from penchant.serving.service import Service


class Call(Caller):
    """One HTTP request."""

    params: Mapping[str, str]  # from the path
    query_string: bytes
    body: bytes
    parsed: Any  # the body, as the route's schema

    def __init__(
        self, service: Service, request_id: str, arrived: float, headers: Headers, receive: Receive
    ) -> None:
        super().__init__(request_id, arrived)
        self.service = service
        self.headers = headers
        self.receive = receive

    async def gone(self) -> None:
        await self.receive()  # after the body, the only message is that of a closed connection


Handler = Callable[[Call], Awaitable[Response]]


@dataclass(frozen=True, slots=True)
class Route:
    method: str
    path: str  # with its parameters as {name}
    pattern: re.Pattern[str]
    access: Access
    handler: Handler
    body: type[BaseModel] | None  # with it the body must be JSON of this form; without, it is left raw
    reply: type[BaseModel] | None  # with it the route is in the OpenAPI document


class Router:
    def __init__(self) -> None:
        self.routes: list[Route] = []

    def add(
        self,
        method: str,
        path: str,
        access: Access,
        *,
        body: type[BaseModel] | None = None,
        reply: type[BaseModel] | None = None,
    ) -> Callable[[Handler], Handler]:
        def register(handler: Handler) -> Handler:
            pattern, template, _ = compile_path(path)
            self.routes.append(Route(method, template, pattern, access, handler, body, reply))
            return handler

        return register

    get = partialmethod(add, "GET")
    post = partialmethod(add, "POST")
    delete = partialmethod(add, "DELETE")


def to_json(content: object) -> bytes:
    return orjson.dumps(content, option=orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_UTC_Z)


def json_response(content: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(to_json(content), status, headers, "application/json")
