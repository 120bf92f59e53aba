"""The ASGI application: the one way that every request takes, from its route to its metrics.

It stands in for FastAPI's middleware, dependency solving and second validation, which together cost
more than a small request's model.
"""

import asyncio
import itertools
import logging
import re
import secrets
from collections.abc import Iterable, Mapping
from functools import lru_cache
from time import perf_counter
from urllib.parse import unquote

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from penchant.http.auth import Access, Guard
from penchant.http.errors import REFUSABLE, Refusal, as_refusal
from penchant.http.routing import Call, Route, Router, json_response
from penchant.http.schemas import parse
from penchant.process.protocol import ARRIVED
from penchant.serving import metrics
from penchant.serving.service import Service

log = logging.getLogger(__name__)

REQUEST_ID = re.compile(rb"[\w.:=-]{1,128}")
SMALL_BODY = 64 * 1024  # never waits for room, so that large uploads cannot crowd out scoring
LARGEST_BODIES_HELD = 8
PAGE_HEADERS = {
    "content-security-policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'; "
    "base-uri 'none'; form-action 'self'",
    "cross-origin-resource-policy": "same-origin",
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cache-control": "no-store",
}


class Gateway:
    def __init__(self, service: Service, guard: Guard, routers: Iterable[Router]) -> None:
        self._service = service
        self._guard = guard
        self._routes = [route for router in routers for route in router.routes]
        self._fixed = {(r.method, r.path): r for r in reversed(self._routes) if not r.pattern.groups}
        self._match_post = lru_cache(256)(self._match)  # their paths name models, and never users
        self._most_bytes = service.settings.max_body_bytes
        self._held: dict[Call, int] = {}  # bytes of each large body in memory
        self._id_prefix = secrets.token_hex(6)
        self._numbers = itertools.count(1)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = dict(scope["headers"])
        call = Call(
            self._service, self._request_id(headers), scope.get(ARRIVED) or perf_counter(), headers, receive
        )
        label = metrics.UNKNOWN
        try:
            route = self._route(scope, call)
            label = route.path
            response = await self._handle(route, scope, call)
        except REFUSABLE as error:
            response = _refuse(as_refusal(error))
        except asyncio.CancelledError:
            response = _refuse(Refusal("deadline", "the server stopped before it could answer. Use another"))
        except Exception:
            log.exception("a request failed", extra={"request_id": call.request_id, "route": label})
            message = f"a fault in Penchant. Its log has the cause, under the request id {call.request_id}"
            response = json_response({"error": message}, 500)
        finally:
            self._held.pop(call, None)
        response.raw_headers.append((b"x-request-id", call.request_id.encode()))
        if scope["method"] != "POST":  # a browser can embed, show or cache only what it may GET
            for name, value in PAGE_HEADERS.items():
                response.headers.setdefault(name, value)
        self._record(call, label, response.status_code)
        await response(scope, receive, send)
        if call.afterwards:
            call.afterwards()

    def _request_id(self, headers: dict[bytes, bytes]) -> str:
        given = headers.get(b"x-request-id")
        if given and REQUEST_ID.fullmatch(given):
            return given.decode()
        return f"{self._id_prefix}-{next(self._numbers):x}"

    def _route(self, scope: Scope, call: Call) -> Route:
        method, path = scope["method"], scope["path"]
        method = "GET" if method == "HEAD" else method
        call.params, call.query_string = {}, scope["query_string"]
        if route := self._fixed.get((method, path)):
            return route
        match = self._match_post if method == "POST" else self._match
        route, call.params = match(method, scope["raw_path"].decode())
        return route

    def _match(self, method: str, sent: str) -> tuple[Route, Mapping[str, str]]:
        """On the path as it was sent, where a "/" in an id may be %2F, and differs from the route's own."""
        found = next(filter(None, (route.pattern.match(sent) for route in self._routes)), None)
        if found is None:
            raise Refusal("unknown_path", "there is no such path. /docs lists them")
        # Only the first path that fits, or DELETE /v1/users/7/history would "delete" the user 7/history.
        methods = {route.method: route for route in reversed(self._routes) if route.pattern == found.re}
        if method not in methods:
            allowed = ", ".join(sorted(methods))
            raise Refusal("wrong_method", f"this path takes only {allowed}", {"allow": allowed})
        return methods[method], {name: _unquote(name, text) for name, text in found.groupdict().items()}

    async def _handle(self, route: Route, scope: Scope, call: Call) -> Response:
        call.may_read_history = (
            self._guard.admit(route.access, call.headers, scope["server"][0]) is Access.FULL
        )
        if route.body is not None:
            content_type = call.headers.get(b"content-type", b"")
            if content_type.partition(b";")[0].strip().lower() != b"application/json":
                raise Refusal("content_type", "send the header `Content-Type: application/json`")
        if route.method == "POST":
            call.body = await self._read_body(call)
            call.arrived = scope.get(ARRIVED) or call.arrived
        if route.body is not None:
            call.parsed = parse(route.body, call.body, self._service.settings)
        return await route.handler(call)

    async def _read_body(self, call: Call) -> bytes:
        size, chunks = 0, []
        self._check_size(int(call.headers.get(b"content-length", 0)))
        while True:
            message = await call.receive()
            if message["type"] == "http.disconnect":
                raise Refusal("caller_gone", "the caller left")
            chunks.append(message["body"])
            size += len(chunks[-1])
            self._check_size(size)
            if size > SMALL_BODY:
                self._hold(call, size)
            if not message["more_body"]:
                return b"".join(chunks)

    def _check_size(self, size: int) -> None:
        if size > self._most_bytes:
            raise Refusal(
                "too_large",
                f"the body is over {self._most_bytes:,} bytes. Split it, or raise --max-body-bytes",
            )

    def _hold(self, call: Call, size: int) -> None:
        self._held[call] = size
        if sum(self._held.values()) > LARGEST_BODIES_HELD * self._most_bytes:
            raise Refusal("overloaded", "too many large bodies are arriving at once. Try again shortly")

    def _record(self, call: Call, route: str, status: int) -> None:
        seconds = perf_counter() - call.arrived
        requests, latency = metrics.of_request(route, call.model, status)
        requests.inc()
        latency.observe(seconds)
        if self._service.settings.access_log:
            fields = {"route": route, "model": call.model, "status": status, "seconds": round(seconds, 6)}
            log.info("request", extra={"request_id": call.request_id, **fields})


def _refuse(refusal: Refusal) -> Response:
    metrics.REFUSALS.labels(refusal.reason).inc()
    return json_response({"error": str(refusal)}, refusal.status, refusal.headers)


def _unquote(name: str, text: str) -> str:
    try:
        return unquote(text, errors="strict")
    except UnicodeDecodeError:
        raise Refusal("invalid", f"{name}: percent-encode it as UTF-8") from None
