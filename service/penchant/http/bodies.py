"""Request bodies, read and unpacked in bounded memory."""

import zlib

from starlette.types import Receive

from penchant.http.auth import Headers
from penchant.serving.refusals import Refusal

SMALL_BODY = 64 * 1024  # never refused for lack of room, so that large uploads cannot crowd out scoring
LARGEST_BODIES_HELD = 8
GZIP_OR_DEFLATE = 32 + zlib.MAX_WBITS


def media_type(headers: Headers) -> bytes:
    return headers.get(b"content-type", b"").partition(b";")[0].strip().lower()


def not_json() -> Refusal:
    return Refusal("content_type", "send the header `Content-Type: application/json`")


class BodyReader:
    def __init__(self, most_bytes: int) -> None:
        self._most_bytes = most_bytes
        self._held: dict[object, int] = {}  # the size of each large body in memory, by its request

    async def read(self, request: object, headers: Headers, receive: Receive) -> bytes:
        """A large body takes up room until `release`."""
        self._check_size(int(headers.get(b"content-length", 0)))
        size, chunks, more = 0, [], True
        while more:
            message = await receive()
            if message["type"] == "http.disconnect":
                raise Refusal("caller_gone", "the caller left")
            chunks.append(message.get("body", b""))
            size, more = size + len(chunks[-1]), message.get("more_body", False)
            self._hold(request, size)
        body = b"".join(chunks)
        if headers.get(b"content-encoding", b"identity").lower() != b"identity":
            body = self._unpack(body)
            self._hold(request, len(body))
        return body

    def release(self, request: object) -> None:
        self._held.pop(request, None)

    def _check_size(self, size: int, verb: str = "is") -> None:
        if size > self._most_bytes:
            message = f"the body {verb} over {self._most_bytes:,} bytes. Split it, or raise --max-body-bytes"
            raise Refusal("too_large", message)

    def _hold(self, request: object, size: int) -> None:
        self._check_size(size)
        if size > SMALL_BODY:
            self._held[request] = size
            if sum(self._held.values()) > LARGEST_BODIES_HELD * self._most_bytes:
                raise Refusal("overloaded", "too many large bodies are arriving at once. Try again shortly")

    def _unpack(self, packed: bytes) -> bytes:
        stream = zlib.decompressobj(GZIP_OR_DEFLATE)
        try:
            body = stream.decompress(packed, self._most_bytes + 1)
        except zlib.error:
            body = b""
        self._check_size(len(body), "unpacks to")
        if not stream.eof or stream.unused_data:
            raise Refusal("malformed", "Content-Encoding: the body must be whole, and in gzip or deflate")
        return body
