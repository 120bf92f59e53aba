"""The server under test, for all but the load itself: looking at it, seeding it and cleaning up."""

import os
from typing import Any

import httpx

from penchant.client import Client, RequestRefused, ServiceError
from penchant.errors import Unavailable, UserError

RETRIES = 5


class TooLarge(UserError):
    """The request is over one of the server's limits."""


def key_headers() -> dict[str, str]:
    """From the environment alone: a flag would show in process lists, and on locust's web page."""
    keys = os.environ.get("PENCHANT_API_KEY") or os.environ.get("PENCHANT_API_KEYS", "").partition(",")[0]
    return {"Authorization": f"Bearer {keys.strip()}"} if keys.strip() else {}


def check_url(url: str) -> str:
    try:
        parsed = httpx.URL(url)
        if parsed.scheme in ("http", "https") and parsed.host and not parsed.userinfo:
            return url.rstrip("/")
    except httpx.InvalidURL:
        pass
    raise UserError(
        "give the server's URL, such as http://127.0.0.1:8000, with no user name or password in it"
    )


class Api(Client):
    def __init__(self, url: str) -> None:
        self.url = check_url(url)
        # A kept connection stays with one replica, whose metrics can be subtracted.
        limits = httpx.Limits(keepalive_expiry=None)
        super().__init__(
            self.url, headers=key_headers(), timeout=30, retries=RETRIES, trust_env=False, limits=limits
        )

    def call(self, method: str, path: str, body: Any = None) -> httpx.Response:
        """With errors that are worded for the load test's user."""
        try:
            return self.send(method, path, body)
        except RequestRefused as refusal:
            problem = f"{method} {path} got {refusal.status} {str(refusal)[:300]!r}"
            if refusal.status in (401, 403):
                problem += ". Set PENCHANT_API_KEY to a key that may write"
            raise (TooLarge if refusal.status == 413 else UserError)(problem) from None
        except ServiceError as error:
            raise Unavailable(f"{self.url} did not serve {method} {path}: {str(error)[:300]!r}") from None

    def json(self, method: str, path: str, body: object = None) -> Any:
        try:
            return self.call(method, path, body).json()
        except UserError:
            raise
        except ValueError:
            raise UserError(f"{self.url}{path} did not answer in JSON. Is that a Penchant server?") from None
