"""What every request gets: an id, the checks against foreign web pages, and its place in the metrics."""

import asyncio
import itertools
import logging
import re
import secrets
from collections.abc import Awaitable
from inspect import isawaitable
from time import perf_counter

from opentelemetry import trace
from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import Response
from starlette.status import WS_1008_POLICY_VIOLATION
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from penchant.http.auth import Guard
from penchant.http.bodies import BodyReader
from penchant.http.errors import REFUSABLE, refusal_response
from penchant.http.exchange import EXCHANGE, Exchange
from penchant.http.lifespan import Lifespan
from penchant.http.responses import OrjsonResponse
from penchant.http.routes import HotRoute
from penchant.serving import metrics
from penchant.serving.refusals import Refusal
from penchant.serving.service import Service

log = logging.getLogger(__name__)

REQUEST_ID = re.compile(rb"[\w.:=-]{1,128}")
PROBES = {"/healthz", "/readyz", "/v2/health/live", "/v2/health/ready"}  # they answer under any host name
PAGE_HEADERS = {
    "content-security-policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'; "
    "base-uri 'none'; form-action 'self'",
    "cross-origin-resource-policy": "same-origin",
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cache-control": "no-store",
}


class ExchangeMiddleware:
    def __init__(
        self, app: ASGIApp, service: Service, guard: Guard, lifespan: Lifespan, shortcuts: dict[str, HotRoute]
    ) -> None:
        self.app = app
        self._lifespan = lifespan
        self._shortcuts = shortcuts
        self._service = service
        self._guard = guard
        self._bodies = BodyReader(service.settings.max_body_bytes)
        self._id_prefix = secrets.token_hex(6)
        self._numbers = itertools.count(1)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self.app(scope, receive, send)
            return
        exchange = scope[EXCHANGE] = Exchange(self._service, self._guard, self._bodies, scope, receive)
        exchange.request_id = self._request_id(exchange.headers.get(b"x-request-id"))
        if scope["type"] == "websocket":
            await self._connect(exchange, receive, send)
            return
        replying = False

        def send_marked(message: Message) -> Awaitable[None]:
            nonlocal replying
            if message["type"] == "http.response.start":
                replying = True
                _add_headers(message, exchange)
                self._record(exchange, message["status"])
            return send(message)

        try:
            if not self._lifespan.started:
                await self._lifespan.start()
            path = scope["path"].removeprefix(scope.get("root_path", ""))
            if path not in PROBES:
                self._check_site(exchange)
            route = self._shortcuts.get(path)
            if route and scope["method"] == "POST" and not scope["query_string"]:
                # The router and the two layers before it would cost a small request 6% more.
                scope["route"] = route
                await route.handle(scope, receive, send_marked)
            else:
                await self.app(scope, receive, send_marked)
        except (Exception, asyncio.CancelledError) as error:
            if replying:
                raise
            response = await _error_response(error, exchange)
            await response(scope, receive, send_marked)
        finally:
            self._bodies.release(exchange)
            del scope[EXCHANGE]  # they refer to each other, so the body would wait for the garbage collector
        if exchange.afterwards:
            exchange.afterwards()

    async def _connect(self, exchange: Exchange, receive: Receive, send: Send) -> None:
        """An application's own WebSocket routes get the same checks of the site and the key."""
        try:
            self._check_site(exchange)
            await self._lifespan.start()
            await self.app(exchange.scope, receive, send)
        except Refusal as refusal:
            await send({"type": "websocket.close", "code": WS_1008_POLICY_VIOLATION, "reason": str(refusal)})

    def _check_site(self, exchange: Exchange) -> None:
        self._guard.check_site(exchange.headers, (exchange.scope.get("server") or ("",))[0])

    def _request_id(self, given: bytes | None) -> str:
        if given and REQUEST_ID.fullmatch(given):
            return given.decode()
        return f"{self._id_prefix}-{next(self._numbers):x}"

    def _record(self, exchange: Exchange, status: int) -> None:
        route, model, seconds = _route(exchange), exchange.model, perf_counter() - exchange.arrived
        requests, latency = metrics.of_request(route, model, status)
        requests.inc()
        latency.observe(seconds)
        if self._service.settings.access_log:
            fields = {"route": route, "model": model, "status": status, "seconds": round(seconds, 6)}
            log.info("request", extra={"request_id": exchange.request_id, **fields})


def _route(exchange: Exchange) -> str:
    """The path's template, which holds no id."""
    return getattr(exchange.scope.get("route"), "path_format", metrics.UNKNOWN)


def _add_headers(start: Message, exchange: Exchange) -> None:
    start["headers"] = [*start.get("headers", ()), (b"x-request-id", exchange.request_id.encode())]
    if exchange.scope["method"] != "POST":  # a browser can embed, show or cache only what it may GET
        headers = MutableHeaders(raw=start["headers"])
        for name, value in PAGE_HEADERS.items():
            headers.setdefault(name, value)


async def _error_response(error: BaseException, exchange: Exchange) -> Response:
    if isinstance(error, asyncio.CancelledError):
        error = Refusal("deadline", "the server stopped before it could answer. Use another")
    if isinstance(error, REFUSABLE):
        return refusal_response(error)
    request_id = exchange.request_id
    log.error("a request failed", exc_info=error, extra={"request_id": request_id, "route": _route(exchange)})
    span = trace.get_current_span()
    span.record_exception(error)
    span.set_status(trace.StatusCode.ERROR, type(error).__name__)
    handlers = exchange.scope["app"].exception_handlers
    if handler := handlers.get(Exception) or handlers.get(500):  # the application's own
        response = handler(Request(exchange.scope), error)
        return await response if isawaitable(response) else response
    message = f"a fault in the server. Its log has the cause, under the request id {request_id}"
    return OrjsonResponse({"error": message}, 500)
