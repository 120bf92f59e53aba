"""Every error becomes {"error": message}, with the status of its reason."""

from typing import Any

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from penchant.errors import DeviceFault, StoreUnavailable, TooMuchWork, Unavailable, UserError
from penchant.http.responses import OrjsonResponse
from penchant.records.faults import describe_faults
from penchant.serving import metrics
from penchant.serving.refusals import Refusal

STATUS = {
    "malformed": 400,
    "content_type": 400,
    "no_key": 401,
    "weak_key": 403,
    "foreign_host": 403,
    "foreign_origin": 403,
    "unknown_model": 404,
    "unknown_item": 404,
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
HEADERS = {401: {"www-authenticate": "Bearer"}, 503: {"retry-after": "1"}}

# A series that first appears at 1 shows no increase, so an alert would miss its first event.
for _reason in STATUS:
    metrics.REFUSALS.labels(_reason)

REASONS = {  # the first that fits
    TooMuchWork: "too_large",
    UserError: "invalid",
    StoreUnavailable: "store_down",
    DeviceFault: "device_fault",
    Unavailable: "overloaded",
}
REFUSABLE = (Refusal, *REASONS)


def refusal_response(error: BaseException) -> Response:
    """For any error that is REFUSABLE."""
    if isinstance(error, Refusal):
        reason = error.reason
    else:
        reason = next(reason for kind, reason in REASONS.items() if isinstance(error, kind))
    metrics.REFUSALS.labels(reason).inc()
    return OrjsonResponse({"error": str(error)}, STATUS[reason], HEADERS.get(STATUS[reason]))


async def _invalid(request: Request, error: RequestValidationError) -> Response:
    """FastAPI's own handler echoes the input, and fails on NaN."""
    faults = [fault | {"loc": fault["loc"][1:]} for fault in error.errors()]  # less "path" or "body"
    return refusal_response(Refusal("invalid", describe_faults(faults)))


async def _http_exception(request: Request, error: HTTPException) -> Response:
    if error.status_code == 404 and "route" not in request.scope:
        response = refusal_response(Refusal("unknown_path", "there is no such path. /docs lists them"))
    elif error.status_code == 405:
        response = refusal_response(
            Refusal("wrong_method", "this path takes another method. /docs lists them")
        )
    else:
        response = OrjsonResponse({"error": error.detail}, error.status_code)
    response.headers.update(error.headers or {})
    return response


EXCEPTION_HANDLERS: dict[Any, Any] = {RequestValidationError: _invalid, HTTPException: _http_exception}
