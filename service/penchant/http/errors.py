"""Every way in which a request is turned down. The reason is a metric label, and fixes the status."""

from penchant.errors import DeviceFault, StoreUnavailable, Unavailable, UserError

STATUS = {
    "malformed": 400,
    "content_type": 400,
    "no_key": 401,
    "weak_key": 403,
    "foreign_host": 403,
    "foreign_origin": 403,
    "unknown_model": 404,
    "unknown_path": 404,
    "wrong_method": 405,
    "stalled": 408,
    "too_large": 413,
    "invalid": 422,
    "caller_gone": 499,  # only ever seen in metrics and logs
    "overloaded": 503,
    "deadline": 503,
    "store_down": 503,
    "device_fault": 503,
}


class Refusal(Exception):
    def __init__(self, reason: str, message: str, headers: dict[str, str] | None = None) -> None:
        super().__init__(message)
        self.reason = reason
        self.status = STATUS[reason]
        self.headers = headers or ({"retry-after": "1"} if self.status == 503 else {})


REFUSABLE = (Refusal, UserError, Unavailable)


def as_refusal(error: Exception) -> Refusal:
    """For any error that is REFUSABLE."""
    if isinstance(error, Refusal):
        return error
    if isinstance(error, StoreUnavailable):
        return Refusal("store_down", str(error))
    if isinstance(error, DeviceFault):
        return Refusal("device_fault", str(error))
    return Refusal("invalid" if isinstance(error, UserError) else "overloaded", str(error))


def overloaded() -> Refusal:
    return Refusal("overloaded", "the server is at capacity. Try again shortly, or add replicas")


def too_late() -> Refusal:
    return Refusal("deadline", "the request waited too long for its turn. Try again shortly, or add replicas")


def check_count(field: str, count: int, most: int, flag: str) -> None:
    if count > most:
        raise Refusal(
            "too_large", f"{field}: {count:,} is over the limit of {most:,}. Send fewer, or raise {flag}"
        )
