"""Requests for a running server: steady traffic from threads, and HTTP written by hand."""

import itertools
import json
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.client import HTTPResponse

LONGEST_TRAFFIC_SECONDS = 180


def items(count, first=0):
    return [f"i{number}" for number in range(first, first + count)]


@contextmanager
def traffic(server, send, callers=2, pause=0.0):
    """Call `send(client, number)` again and again. Yields the growing list of what it returns."""
    results, done, numbers = [], threading.Event(), itertools.count()
    deadline = time.monotonic() + LONGEST_TRAFFIC_SECONDS

    def call():
        with server.client() as client:
            while not done.wait(pause) and time.monotonic() < deadline:
                results.append(send(client, next(numbers)))

    with ThreadPoolExecutor(callers) as threads:
        running = [threads.submit(call) for _ in range(callers)]
        try:
            yield results
        finally:
            done.set()
        for caller in running:
            caller.result()


def post_head(path, *headers):
    lines = [f"POST {path} HTTP/1.1", "Host: localhost", "Content-Type: application/json", *headers]
    return "\r\n".join([*lines, "", ""]).encode()


def post_bytes(path, **body):
    content = json.dumps(body).encode()
    return post_head(path, f"Content-Length: {len(content)}") + content


def connect(server, first_bytes=b""):
    connection = socket.create_connection(("127.0.0.1", server.port), timeout=60)
    connection.sendall(first_bytes)
    return connection


def read_reply(connection):
    """The status and the JSON body."""
    with HTTPResponse(connection) as response:
        response.begin()
        return response.status, json.loads(response.read())
