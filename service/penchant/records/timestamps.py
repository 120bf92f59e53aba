"""Timestamps as callers spell them, and those that `Client` gives to events without one."""

import re
import time
from datetime import UTC, datetime, timedelta
from decimal import ROUND_HALF_UP, Decimal
from typing import Any

from penchant.errors import UserError

MILLISECONDS = range(-62_135_596_800_000, 253_402_300_800_000)  # the years 1 to 9999
EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
FIRST_MILLISECOND = 10**11  # as seconds this is the year 5138, as milliseconds 1973
NUMBER = re.compile(r"-?[0-9]{1,19}(\.[0-9]*)?")
# 20260301, and perhaps the hour, the minute and the second
DIGIT_DATE = re.compile(r"((?:19[7-9]|20\d)\d(?:0[1-9]|1[0-2])[0-3]\d)([0-2]\d(?:[0-5]\d){0,2})?")
MOST_USERS = 10_000

Time = datetime | str | float  # without a zone, UTC; a number counts from 1970


def milliseconds(value: Any) -> int | None:
    """It must agree with `files.times`, or an event both posted and ingested is stored twice."""
    if type(value) is int and 10**12 <= value < 10**13:  # the usual case, and no date has 13 digits
        return value
    if type(value) in (int, float) and DIGIT_DATE.fullmatch(str(value).removesuffix(".0")):
        raise UserError("this number may be a date or an epoch time. Send ISO 8601, such as 2026-03-01")
    if isinstance(value, datetime):
        value = value.isoformat()
    elif hasattr(value, "item"):  # a number of NumPy's
        value = value.item()
    try:
        if value is None:
            return None
        if type(value) in (int, float):
            return _from_epoch(Decimal(str(value)))
        if date := DIGIT_DATE.fullmatch(value):
            value = f"{date[1]}T{date[2] or '00'}"
        if NUMBER.fullmatch(value):
            return _from_epoch(Decimal(value))
        moment = datetime.fromisoformat(value)
        return (moment.replace(tzinfo=moment.tzinfo or UTC) - EPOCH) // timedelta(milliseconds=1)
    except (ValueError, TypeError, ArithmeticError):
        raise UserError(
            "expected ISO 8601, such as 2026-03-01T10:00:00Z, or epoch seconds or milliseconds"
        ) from None


def _from_epoch(number: Decimal) -> int:
    """Seconds, milliseconds, microseconds or nanoseconds, told apart by size."""
    if abs(number) < FIRST_MILLISECOND:
        microseconds = number * 10**6
    elif abs(number) <= FIRST_MILLISECOND * 10**3:
        microseconds = number * 1000
    else:
        microseconds = number if number <= FIRST_MILLISECOND * 10**6 else number // 1000
    return int(microseconds.to_integral_value(ROUND_HALF_UP) / 1000)


def moment(value: Any) -> int | None:
    """As `milliseconds`, for a time that a calendar can show."""
    if (ms := milliseconds(value)) is not None and ms not in MILLISECONDS:
        raise UserError("this is outside the years 1 to 9999. Send seconds or milliseconds")
    return ms


def iso_time(ms: int) -> str:
    return (EPOCH + timedelta(milliseconds=ms)).isoformat(timespec="seconds").replace("+00:00", "Z")


class Timestamps:
    """Ties sort by item id, so to keep their order a user's events each get a millisecond of their own.
    A long list then runs ahead of the clock, and that user's next events must follow it."""

    def __init__(self) -> None:
        self._latest: dict[str, int] = {}
        self._prune_at = MOST_USERS

    def next(self, user_id: str) -> int:
        now = now_ms()
        if len(self._latest) > self._prune_at:
            self._latest = {user: stamp for user, stamp in self._latest.items() if stamp >= now}
            self._prune_at = len(self._latest) + MOST_USERS
        stamp = self._latest[user_id] = max(now, self._latest.get(user_id, 0) + 1)
        return stamp


def now_ms() -> int:
    return time.time_ns() // 1_000_000
