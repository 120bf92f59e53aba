"""A small S3 in memory, on loopback, with the quirks of storage that SeaweedFS does not have."""

import hashlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.sax.saxutils import escape


class QuirkyS3(ThreadingHTTPServer):
    """One bucket, which cannot delete in bulk."""

    missing_status = 404
    conditional_writes = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.objects = {}
        self.denies = lambda method, key: False


def tag(content):
    return hashlib.sha256(content).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def answer(self):
        url, s3 = urlsplit(self.path), self.server
        key, query = unquote(url.path[1:].partition("/")[2]), dict(parse_qsl(url.query))
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        if s3.denies(self.command, key):
            return 403, b"<Error><Code>AccessDenied</Code></Error>"
        if self.command == "POST":
            return 501, b"<Error><Code>NotImplemented</Code></Error>"
        if self.command == "DELETE":
            s3.objects.pop(key, None)
            return 204, b""
        if self.command == "PUT":
            if "if-none-match" in self.headers and s3.conditional_writes and key in s3.objects:
                return 412, b""
            s3.objects[key] = body
            return 200, b""
        if "list-type" in query:
            return (
                200,
                f"<ListBucketResult>{''.join(dict.fromkeys(self.entries(query)))}</ListBucketResult>".encode(),
            )
        return (200, s3.objects[key]) if key in s3.objects else (s3.missing_status, b"")

    def entries(self, query):
        prefix = query.get("prefix", "")
        for key, content in sorted(self.server.objects.items()):
            if key.startswith(prefix) and key > query.get("start-after", ""):
                name, slash, _ = key.removeprefix(prefix).partition("/")
                if slash and "delimiter" in query:
                    yield f"<CommonPrefixes><Prefix>{escape(prefix + name)}/</Prefix></CommonPrefixes>"
                else:
                    yield (
                        f"<Contents><Key>{escape(key)}</Key><Size>{len(content)}</Size><ETag>{tag(content)}</ETag>"
                        "<LastModified>2026-01-01T00:00:00Z</LastModified></Contents>"
                    )

    def reply(self):
        status, body = self.answer()
        self.send_response(status)
        self.send_header("content-length", str(len(body)))
        self.send_header("etag", tag(body))
        self.send_header("last-modified", "Thu, 01 Jan 2026 00:00:00 GMT")
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = reply

    def log_message(self, *_):
        pass
