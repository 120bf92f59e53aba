"""Requests that are turned down."""


class Refusal(Exception):
    """`reason` is a metric label, from which the HTTP layer also picks the status."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason


def overloaded() -> Refusal:
    return Refusal("overloaded", "the server is at capacity. Try again shortly, or add replicas")


def too_late() -> Refusal:
    return Refusal("deadline", "the request waited too long for its turn. Try again shortly, or add replicas")


def check_count(field: str, count: int, most: int, flag: str) -> None:
    if count > most:
        raise Refusal(
            "too_large", f"{field}: {count:,} is over the limit of {most:,}. Send fewer, or raise {flag}"
        )
