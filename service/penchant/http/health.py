"""Health, readiness and metrics. They need no key, and never wait for a queue or the store."""

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.responses import Response

from penchant.http import schemas
from penchant.http.auth import Access
from penchant.http.routing import Call, Router, json_response
from penchant.serving import metrics
from penchant.serving.service import Service

router = Router()


def why_not_alive(service: Service) -> str | None:
    return "the GPU's context is lost. Replace this process" if service.scorer.device_lost else None


def why_not_ready(service: Service) -> str | None:
    """A store that fails later leaves a server ready: all replicas share it, and a 503 beats no endpoint."""
    if service.draining:
        return "the server is shutting down. Use another"
    if not service.caught_up and service.settings.when_store_down == "fail":
        return "the store has not answered yet. The server's log has the cause"
    return why_not_alive(service)


@router.get("/healthz", Access.PROBE, reply=schemas.Health)
async def health(call: Call) -> Response:
    """Fails only when the process must be replaced."""
    return _verdict(call.service, "ok", why_not_alive(call.service))


@router.get("/readyz", Access.PROBE, reply=schemas.Health)
async def readiness(call: Call) -> Response:
    """Fails until the store has answered once, and from SIGTERM on."""
    return _verdict(call.service, "ready", why_not_ready(call.service))


@router.get("/metrics", Access.OPEN)
async def exposition(call: Call) -> Response:
    return Response(metrics.exposition(call.service), media_type=CONTENT_TYPE_PLAIN_0_0_4)


def _verdict(service: Service, status: str, problem: str | None) -> Response:
    if problem:
        return json_response({"error": problem}, 503, {"retry-after": "1"})
    return json_response({"status": status, "store": "up" if service.store_up else "down"})
