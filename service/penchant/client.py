"""`Client`: call a running Penchant from Python. It loads neither NumPy nor any engine."""

import json
import random
import threading
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from datetime import datetime
from time import sleep
from typing import Any, NotRequired, Self, TypedDict, TypeVar, Unpack
from urllib.parse import quote

import httpx
import orjson

from penchant.errors import Unavailable, UserError
from penchant.records.fields import Id, PageFields, RankFields, ScoreFields
from penchant.records.history import Attributes
from penchant.records.ids import as_id
from penchant.records.timestamps import Time, Timestamps

RETRIED = (408, 429, 502, 503, 504)  # all but 408 and 503 come from a proxy on the way
FIRST_WAIT_SECONDS = 0.05


class NewEvent(TypedDict):
    user_id: Id
    item_id: Id
    timestamp: NotRequired[Time | None]
    behavior: NotRequired[str | None]
    request_id: NotRequired[str | None]  # of the page that it came from
    value: NotRequired[float | None]


class NewImpression(TypedDict):
    user_id: Id
    items: Iterable[Id]  # in their order on the page
    positions: NotRequired[Iterable[int] | None]
    timestamp: NotRequired[Time | None]
    context: NotRequired[Attributes | None]
    features: NotRequired[Mapping[str, Iterable[Any]] | None]
    request_id: NotRequired[str | None]  # this and the rest, from the reply that chose the items
    model: NotRequired[str | None]
    version: NotRequired[int | None]
    scores: NotRequired[Iterable[float] | None]
    goals: NotRequired[Mapping[str, Iterable[float]] | None]
    test: NotRequired[str | None]
    arm: NotRequired[str | None]


class ServedFields(TypedDict, total=False):
    model: str | None
    split_key: Id | None


class RecordedFields(ServedFields, total=False):
    record: bool  # stores the reply as an impression
    first_position: int | None
    test: str | None  # with `arm`, for a caller who divides users
    arm: str | None


class ScoreOptions(ScoreFields, ServedFields): ...


class RankOptions(RankFields, RecordedFields): ...


class SimilarOptions(PageFields, RecordedFields, total=False):
    user_id: Id | None


Timed = TypeVar("Timed", NewEvent, NewImpression, dict[str, Any])


@dataclass(frozen=True, kw_only=True)
class Scores:
    scores: list[float]
    model: str
    version: int
    request_id: str
    history_length: int
    unknown_items: list[str]
    goals: dict[str, list[float]] | None = None  # if the model has any
    test: str | None = None  # with `arm`, if the request is in an A/B test
    arm: str | None = None
    degraded: bool = False  # the store was down or had lost its data, so history is missing
    history: list[str] | None = None  # with `explain`
    contributions: list[dict[str, Any]] | None = None  # with `explain`, what moved each score
    attention: list[list[float]] | None = None  # [C, T], with `explain`, if the model has any
    signals: list[dict[str, float]] | None = None  # likewise, the live signals behind each score


@dataclass(frozen=True, kw_only=True)
class Ranking(Scores):
    items: list[str]  # best first
    values: list[float] | None = None  # with a rule, by which the items were ordered
    explored: list[str] | None = None  # with `explore`, the items that were drawn
    shortlist: int | None = None  # how many of a large catalogue's items were scored in full
    unknown_context: list[str] | None = None  # with `record`, names that were stored but that no model reads


@dataclass(frozen=True, kw_only=True)
class Similar(Ranking):
    """Without a user, the scores only order the items."""


@dataclass(frozen=True)
class StoredEvent:
    item_id: str
    timestamp: datetime
    behavior: str = ""


Reply = TypeVar("Reply", Scores, Ranking, Similar, StoredEvent)


class ServiceError(Exception):
    """A call that failed. `status` and `request_id` are None if no reply came."""

    def __init__(self, message: str, status: int | None = None, request_id: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.request_id = request_id


class RequestRefused(ServiceError, UserError):
    """The request or its key must change. The message says how."""


class ServiceUnavailable(ServiceError, Unavailable):
    """The service was unreachable, slow or overloaded on every try. A write may still have been stored."""


class Client:
    """A pool of connections to one service. Make one, and share it between threads.

    `timeout` is for connecting and for each wait on a reply. A failed call is tried `retries` more times,
    unless the service asks for a pause of over `longest_wait` seconds. `options` go to `httpx.Client`.
    """

    def __init__(
        self,
        url: str = "http://127.0.0.1:8000",
        *,
        key: str | None = None,
        timeout: float = 5.0,
        retries: int = 2,
        longest_wait: float = 5.0,
        **options: Any,
    ) -> None:
        if not url.lower().startswith(("http://", "https://")):
            raise UserError("the URL must start with http:// or https://")
        self._http = httpx.Client(base_url=url, timeout=timeout, **options)
        self._http.headers["content-type"] = "application/json"
        if key := (key or "").strip():
            if not key.isprintable():  # httpx would refuse it later, and quote it
                raise UserError("the key holds a line break or a control character. Pass one key alone")
            self._http.headers.update({b"authorization": f"Bearer {key}".encode()})
        self._retries = retries
        self._longest_wait = longest_wait
        self._stamps = Timestamps()
        self._stamping = threading.Lock()

    def score(self, user_id: Id, candidates: Iterable[Id], **more: Unpack[ScoreOptions]) -> Scores:
        """A probability for each candidate, in their order. `history` (oldest first) replaces the store's."""
        return self._ask(Scores, "v1/score", {"user_id": user_id, "candidates": candidates, **more})

    def rank(self, user_id: Id, k: int = 10, **more: Unpack[RankOptions]) -> Ranking:
        """The best `k` of the `candidates`. Without them: of the catalogue, less what the user has seen."""
        return self._ask(Ranking, "v1/rank", {"user_id": user_id, "k": k, **more})

    def similar(self, item_ids: Iterable[Id], k: int = 10, **more: Unpack[SimilarOptions]) -> Similar:
        """The `k` items that go best with one item, or with a basket."""
        return self._ask(Similar, "v1/similar", {"item_ids": item_ids, "k": k, **more})

    def add_event(
        self,
        user_id: Id,
        item_id: Id,
        *,
        behavior: str | None = None,
        request_id: str | None = None,
        value: float | None = None,
        wait: bool = False,
    ) -> None:
        """Record something that a user has just done."""
        event: Any = _given({"behavior": behavior, "request_id": request_id, "value": value})
        self.add_events([{"user_id": user_id, "item_id": item_id} | event], wait=wait)

    def add_events(self, events: Iterable[NewEvent], *, wait: bool = False) -> int:
        """Store the events, and count them. If one is refused, none is stored.

        With `wait` it returns only when the server's signals include them, which suits replays and tests.
        """
        return self._store("events", self.stamp(events), wait)

    def add_impression(
        self, user_id: Id, items: Iterable[Id], *, context: Attributes | None = None, wait: bool = False
    ) -> None:
        """Record what a user has just been shown, in order."""
        self.add_impressions([{"user_id": user_id, "items": items, "context": context}], wait=wait)

    def add_impressions(self, impressions: Iterable[NewImpression], *, wait: bool = False) -> int:
        """Store what users were shown, and count the pages. Otherwise as `add_events`."""
        return self._store("impressions", self.stamp(impressions), wait)

    def stamp(self, events: Iterable[Timed]) -> list[Timed]:
        """Copies in which each missing timestamp is now, in order. Sent twice, they are stored once."""
        copies = [event.copy() for event in events]
        with self._stamping:
            for event in copies:
                if event.get("timestamp") is None:
                    event["timestamp"] = self._stamps.next(str(event.get("user_id")))
        return copies

    def put_items(self, items: Iterable[Attributes]) -> int:
        """Add or change items, each as {"item_id": ..., attributes..., "available": ...}.

        Returns how many were stored. A change to a deleted item is dropped, unless it makes that available.
        """
        return self._call("POST", "v1/items", {"items": items})["accepted"]

    def item(self, item_id: Id) -> dict[str, Any]:
        """As `put_items` takes it. An unknown item is refused, with the status 404."""
        return self._call("GET", f"v1/items/{_in_path(item_id, 'item_id')}")

    def delete_item(self, item_id: Id) -> None:
        self._call("DELETE", f"v1/items/{_in_path(item_id, 'item_id')}")

    def history(self, user_id: Id) -> list[StoredEvent]:
        """Oldest first."""
        return [
            _reply(StoredEvent, event | {"timestamp": datetime.fromisoformat(event["timestamp"])})
            for event in self._call("GET", f"v1/users/{_in_path(user_id)}/history")["events"]
        ]

    def merge(self, user_id: Id, session_id: Id) -> None:
        """After a login, move what the session did and was shown to the user."""
        self._call("POST", f"v1/users/{_in_path(user_id)}/merge", {"from": session_id})

    def delete_user(self, user_id: Id) -> None:
        self._call("DELETE", f"v1/users/{_in_path(user_id)}")

    def models(self) -> list[dict[str, Any]]:
        """What serves now: each model's name, version, kind, engine, device and more."""
        return self._call("GET", "v1/models")["models"]

    def close(self) -> None:
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _ask(self, kind: type[Reply], path: str, question: dict[str, Any]) -> Reply:
        if question.get("record"):
            [question] = self.stamp([question])
        return _reply(kind, self._call("POST", path, _given(question)))

    def _store(self, kind: str, rows: list[Timed], wait: bool) -> int:
        return self._call("POST", f"v1/{kind}?wait=true" if wait else f"v1/{kind}", {kind: rows})["accepted"]

    def _call(self, method: str, path: str, body: Mapping[str, Any] | None = None) -> Any:
        response = self.send(method, path, body)
        if reply := _json_object(response):
            return reply
        raise _failure(response)

    def send(self, method: str, path: str, body: Mapping[str, Any] | None = None) -> httpx.Response:
        """The 200 reply of any route. A retry sends the same bytes, so events need timestamps."""
        request = self._http.build_request(method, path, content=_encode(body) if body else None)
        retry = 0
        while True:
            wait = min(FIRST_WAIT_SECONDS * 2**retry, self._longest_wait)
            try:
                response = self._http.send(request)
            except httpx.TransportError as error:
                address = request.url.netloc.decode()
                failure: ServiceError = ServiceUnavailable(f"no reply from {address}: {error!r}")
            else:
                if response.status_code == 200:
                    return response
                failure = _failure(response)
                asked = response.headers.get("retry-after", "")
                wait = max(wait, float(asked)) if asked.isdecimal() else wait
            if not isinstance(failure, Unavailable) or retry >= self._retries or wait > self._longest_wait:
                raise failure
            sleep(wait * random.uniform(1, 1.25))  # jitter, so that callers do not all retry at once
            retry += 1


def _reply(kind: type[Reply], content: dict[str, Any]) -> Reply:
    """Fields that a newer server adds are left out."""
    return kind(**{field.name: content[field.name] for field in fields(kind) if field.name in content})


def _given(fields: dict[str, Any]) -> dict[str, Any]:
    """Without those that are None, which an older server would refuse by their names."""
    return {name: value for name, value in fields.items() if value is not None}


def _in_path(id_: Id, field: str = "user_id") -> str:
    try:
        text = as_id(id_)
    except UserError as error:
        raise RequestRefused(f"{field}: {error}") from None
    # Dots too, or the ids "." and ".." would be resolved as steps of the path.
    return quote(text, safe="", errors="surrogatepass").replace(".", "%2E")


def _encode(body: Mapping[str, Any]) -> bytes:
    """Not by orjson, which cannot write a long integer id, and would pass NaN off as null."""
    try:
        return json.dumps(body, default=_plain, allow_nan=False, separators=(",", ":")).encode()
    except (TypeError, ValueError) as error:
        raise RequestRefused(f"the request cannot be written as JSON: {error}") from None


def _plain(value: Any) -> Any:
    if isinstance(value, datetime):
        return value.isoformat()
    if hasattr(value, "tolist"):  # the arrays and scalars of NumPy, pandas and torch
        return value.tolist()
    if isinstance(value, Iterable) and not isinstance(value, bytes | bytearray):
        return dict(value) if isinstance(value, Mapping) else list(value)
    raise TypeError(f"it holds a value of the type {type(value).__name__}")


def _json_object(response: httpx.Response) -> dict[str, Any]:
    try:
        content = orjson.loads(response.content)
    except orjson.JSONDecodeError:
        return {}
    return content if isinstance(content, dict) else {}


def _failure(response: httpx.Response) -> ServiceError:
    status = response.status_code
    kind = (
        ServiceUnavailable
        if status in RETRIED
        else RequestRefused
        if response.is_client_error
        else ServiceError
    )
    message = (
        _json_object(response).get("error")
        or f"a reply with status {status} is not Penchant's. Check the URL"
    )
    return kind(message, status, response.headers.get("x-request-id"))
