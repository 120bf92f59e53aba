"""Uvicorn's HTTP protocol, with what it lacks: limits on a request's time to arrive, on headers and on
pipelining, the body of a request that offers an upgrade, and a stop that loses no request."""

import asyncio
from collections.abc import Sized
from time import perf_counter
from typing import Any

from httptools import HttpParserError, HttpParserUpgrade, HttpRequestParser
from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol, RequestResponseCycle

from penchant.http.errors import refusal_response
from penchant.http.exchange import ARRIVED
from penchant.serving.refusals import Refusal

PARSED_AT_ONCE = 16 * 1024  # bounds the pipelined requests that wait as objects, at some 3 KB each
MOST_HEADER_BYTES = 128 * 1024
LAST_REQUEST_SECONDS = 1.0
NOT_HTTP = Refusal("malformed", "this is not a valid HTTP/1.1 request")


class _OnePacket:
    """A reply's transport, which sends the head with the body, and so saves a system call."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self._head: bytes | None = None
        self.close, self.is_closing = transport.close, transport.is_closing

    def write(self, data: bytes) -> None:
        if self._head is not None:
            self._transport.write(self._head + data)
            self._head = b""
        elif data.startswith(STATUS_LINE[100]):
            self._transport.write(data)
        else:
            self._head = data


class _PipelineFlow(FlowControl):
    """Uvicorn reads on after every reply, however many pipelined requests still wait."""

    def __init__(self, transport: asyncio.Transport, waiting: Sized) -> None:
        super().__init__(transport)
        self._waiting = waiting

    def resume_reading(self) -> None:
        if self.read_paused and not self._waiting:
            super().resume_reading()


class GuardedProtocol(HttpToolsProtocol):
    def __init__(self, *args: Any, read_timeout: float, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._read_timeout = read_timeout
        self._awaited_since: float | None = None  # set while the next move is the client's
        self._header_bytes = 0  # since the last byte of a body
        self._unparsed = bytearray()
        self._answering: RequestResponseCycle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.flow = _PipelineFlow(transport, self.pipeline)
        self._check_progress()

    def connection_lost(self, exc: Exception | None) -> None:
        self._watch.cancel()
        self.cycle = self._answering or self.cycle  # Uvicorn would tell only the last of pipelined requests
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._unparsed += data
        self._parse()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._parse()

    def _parse(self) -> None:
        while self._unparsed and not self.pipeline and not self.transport.is_closing():
            self._unset_keepalive_if_required()
            data = bytes(self._unparsed[:PARSED_AT_ONCE])
            del self._unparsed[:PARSED_AT_ONCE]
            self._header_bytes += len(data)
            while data:
                data = self._feed(data)
            if self._header_bytes > MOST_HEADER_BYTES:
                self._refuse(Refusal("too_large", f"the headers are over {MOST_HEADER_BYTES:,} bytes"))

    def _feed(self, data: bytes) -> bytes:
        """What must be fed again. The parser drops the body of a request that offers an upgrade, as Java's
        client and `curl --http2` do. So that request is read a second time, without the offer."""
        try:
            self.parser.feed_data(data)
        except HttpParserError:
            self._refuse(NOT_HTTP)
        except HttpParserUpgrade as offer:
            method, version = self.parser.get_method(), self.parser.get_http_version().encode()
            kept = [b"%s: %s\r\n" % header for header in self.headers if header[0] != b"upgrade"]
            if len(kept) < len(self.headers):
                self.parser = HttpRequestParser(self)
                head = b"%s %s HTTP/%s\r\n%s\r\n" % (method, self.url, version, b"".join(kept))
                return head + data[offer.args[0] :]
            self._refuse(NOT_HTTP)  # CONNECT
        return b""

    def _should_upgrade(self) -> bool:
        return True  # keeps Uvicorn from answering the first reading

    def _start_asgi_task(self, cycle: Any, app: Any) -> None:
        self._answering = cycle
        if cycle.scope["method"] == "POST":  # Penchant's replies to it always have a body
            cycle.transport = _OnePacket(cycle.transport)
        super()._start_asgi_task(cycle, app)

    def on_message_begin(self) -> None:
        self._awaited_since = perf_counter()
        super().on_message_begin()

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._awaited_since, self._header_bytes = None, 0
        self.scope[ARRIVED] = perf_counter()  # type: ignore[literal-required]
        super().on_message_complete()

    def shutdown(self) -> None:
        """Uvicorn would close a connection that has just opened, or whose request has begun to arrive."""
        if self._awaited_since is None:
            super().shutdown()
        else:
            self.retire(within=0)
            self.loop.call_later(LAST_REQUEST_SECONDS, super().shutdown)

    def _check_progress(self) -> None:
        """One slow timer a connection, which is cheaper than one for each request."""
        self._watch = self.loop.call_later(self._read_timeout / 4, self._check_progress)
        answering = self.cycle is not None and not self.cycle.response_complete and not self.flow.write_paused
        if self._awaited_since is None:
            if self.transport.is_closing() or not (answering or self.timeout_keep_alive_task):
                self._awaited_since = perf_counter()
        elif perf_counter() - self._awaited_since > self._read_timeout:
            if self.scope is not None and ARRIVED not in self.scope:
                self._refuse(
                    Refusal("stalled", f"the request did not arrive within {self._read_timeout:g} s")
                )
            self.transport.abort()

    def _refuse(self, refusal: Refusal) -> None:
        if self.transport.is_closing():
            return
        reply = refusal_response(refusal)
        head = b"".join(b"%s: %s\r\n" % header for header in reply.raw_headers) + b"connection: close\r\n\r\n"
        self.transport.write(STATUS_LINE[reply.status_code] + head + reply.body)
        self.transport.close()
