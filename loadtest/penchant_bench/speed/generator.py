"""A load generator that costs far less than the cheapest request: ready-made bytes, sockets and `select`.

Event loops round their timers to milliseconds, which is longer than a small request takes.
"""

import socket
from collections.abc import Callable, Iterable, Mapping
from itertools import cycle
from select import select
from time import perf_counter
from typing import NamedTuple, Self

import orjson
from httptools import HttpResponseParser

from penchant.errors import Unavailable

MOST_CONNECTIONS = 800  # `select` takes no descriptor above 1023
TIMEOUT_SECONDS = 60
DROPPED = 0  # the status of a request whose connection broke


class Target(NamedTuple):
    """A loopback port, and the HTTP messages to send it in rotation."""

    port: int
    messages: Iterable[bytes]
    last: bytes | None = None  # a write with `?wait=true`, after which counting has caught up
    cpu_seconds: Callable[[], float] | None = None  # the server's, so far


class TimedReply(NamedTuple):
    due: float  # seconds from the start of the run
    seconds: float  # from when it was due, however late it was sent
    status: int


def post(path: str, body: object, headers: Mapping[str, object] | None = None) -> bytes:
    content = body if isinstance(body, bytes) else orjson.dumps(body)
    fields = {"Host": "127.0.0.1", "Content-Length": len(content)}
    fields |= headers or {"Content-Type": "application/json"}
    lines = [f"POST {path} HTTP/1.1", *(f"{name}: {value}" for name, value in fields.items())]
    return "\r\n".join([*lines, "", ""]).encode() + content


class _Connection(socket.socket):
    def __init__(self, port: int) -> None:
        super().__init__()
        self.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.connect(("127.0.0.1", port))
        self._parser = HttpResponseParser(self)
        self._complete = False
        self.body = bytearray()

    def on_message_begin(self) -> None:
        self._complete = False
        self.body.clear()

    def on_body(self, chunk: bytes) -> None:
        self.body += chunk

    def on_message_complete(self) -> None:
        self._complete = True

    def read(self) -> int | None:
        """The status, once the whole reply is there."""
        try:
            received = self.recv(1 << 16)
        except ConnectionError:
            received = b""
        if not received:
            return DROPPED
        self._parser.feed_data(received)
        return self._parser.get_status_code() if self._complete else None


class Generator:
    """Keeps its connections, and its place in the rotation, from one run to the next."""

    def __init__(self, target: Target) -> None:
        self.target, self._messages = target, cycle(target.messages)
        self._idle: list[_Connection] = []
        self._busy: dict[_Connection, float] = {}  # when each one's request was due

    def exchange(self, message: bytes | None = None) -> bytes:
        """Send this message or the next one alone, and return its reply's body. It must succeed."""
        self._send(perf_counter(), message)
        [reply] = self._drain(0)
        body = bytes(self._idle[-1].body) if reply.status != DROPPED else b""
        if reply.status != 200:
            raise Unavailable(f"a benchmark's request got status {reply.status}: {body.decode()[:500]}")
        return body

    def catch_up(self) -> float:
        """The seconds until the server has counted all that it was sent. A long wait ends in a 503."""
        start = perf_counter()
        while perf_counter() < start + TIMEOUT_SECONDS:
            self._send(start, self.target.last)
            if self._drain(start)[0].status == 200:
                return perf_counter() - start
        raise Unavailable(f"the server under test has not caught up in {TIMEOUT_SECONDS} s")

    def saturate(self, seconds: float, connections: int) -> list[TimedReply]:
        """A closed loop: each connection sends its next request as soon as it has its reply."""
        start, replies = perf_counter(), list[TimedReply]()
        while not replies or perf_counter() < start + seconds:
            while len(self._busy) < connections:
                self._send(perf_counter())
            replies += self._collect(start)
        return replies + self._drain(start)

    def offer(self, arrivals: Iterable[float]) -> list[TimedReply]:
        """An open loop: a request at each of these rising times, whether or not earlier ones are answered."""
        start, replies = perf_counter(), list[TimedReply]()
        for arrival in arrivals:
            replies += self._collect(start, 0) if self._busy else []
            while len(self._busy) >= MOST_CONNECTIONS:
                replies += self._collect(start)
            while (wait := start + arrival - perf_counter()) > 0:
                replies += self._collect(start, wait)
            self._send(start + arrival)
        return replies + self._drain(start)

    def _send(self, due: float, message: bytes | None = None) -> None:
        connection = self._idle.pop() if self._idle else _Connection(self.target.port)
        self._busy[connection] = due
        connection.sendall(message or next(self._messages))

    def _collect(self, start: float, wait: float = TIMEOUT_SECONDS) -> list[TimedReply]:
        ready, _, _ = select(self._busy, (), (), wait)
        if not ready and wait == TIMEOUT_SECONDS:
            raise Unavailable(f"the server under test has not answered for {TIMEOUT_SECONDS} s")
        replies = []
        for connection in ready:
            if (status := connection.read()) is not None:
                due = self._busy.pop(connection)
                replies.append(TimedReply(due - start, perf_counter() - due, status))
                if status == DROPPED:
                    connection.close()
                else:
                    self._idle.append(connection)
        return replies

    def _drain(self, start: float) -> list[TimedReply]:
        replies = []
        while self._busy:
            replies += self._collect(start)
        return replies

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for connection in (*self._idle, *self._busy):
            connection.close()
