"""The server under test, for all but the load itself: looking at it, seeding it and cleaning up."""

import os
import time
from typing import Any, Self

import httpx

from penchant.errors import Unavailable, UserError

ATTEMPTS = 5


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


class Api:
    def __init__(self, url: str) -> None:
        self.url = check_url(url)
        # A kept connection stays with one replica, whose metrics can be subtracted.
        limits = httpx.Limits(keepalive_expiry=None)
        self._http = httpx.Client(
            base_url=self.url, headers=key_headers(), timeout=30, trust_env=False, limits=limits
        )

    def call(self, method: str, path: str, body: object = None) -> httpx.Response:
        """Every call here is safe to repeat, so a busy server gets a few more chances."""
        for attempt in range(ATTEMPTS):
            time.sleep(0.25 * attempt)
            try:
                response = self._http.request(method, path, json=body)
            except httpx.TransportError as error:
                problem = str(error) or type(error).__name__
                continue
            if response.is_success:
                return response
            problem = f"{response.status_code} {response.text[:300]!r}"
            if response.status_code in (401, 403):
                raise UserError(
                    f"{method} {path} got {problem}. Set PENCHANT_API_KEY to a key that may write"
                )
            if response.status_code < 500:
                raise (TooLarge if response.status_code == 413 else UserError)(
                    f"{method} {path} got {problem}"
                )
        raise Unavailable(f"{self.url} did not serve {method} {path}: {problem}")

    def json(self, method: str, path: str, body: object = None) -> Any:
        try:
            return self.call(method, path, body).json()
        except UserError:
            raise
        except ValueError:
            raise UserError(f"{self.url}{path} did not answer in JSON. Is that a Penchant server?") from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._http.close()
