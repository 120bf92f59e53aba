"""Health, readiness and metrics. They need no key, and never wait for a queue or the store."""

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.responses import PlainTextResponse, Response

from penchant.http import replies
from penchant.http.errors import HEADERS
from penchant.http.responses import OrjsonResponse
from penchant.http.routes import CurrentService, new_router
from penchant.serving import metrics
from penchant.serving.service import Service

router = new_router("health")


def why_not_alive(service: Service) -> str | None:
    return "the GPU's context is lost. Replace this process" if service.scorer.device_lost else None


def why_not_ready(service: Service) -> str | None:
    """A store that fails later leaves a server ready: all replicas share it, and a 503 beats no endpoint."""
    if service.draining:
        return "the server is shutting down. Use another"
    if not service.caught_up and service.settings.when_store_down == "fail":
        return "the store has not answered yet. The server's log has the cause"
    return why_not_alive(service)


@router.get("/healthz", response_model=replies.Health)
async def health(service: CurrentService) -> Response:
    """Fails only when the process must be replaced."""
    return _verdict(service, "ok", why_not_alive(service))


@router.get("/readyz", response_model=replies.Health)
async def readiness(service: CurrentService) -> Response:
    """Fails until the store has answered once, and from SIGTERM on."""
    return _verdict(service, "ready", why_not_ready(service))


@router.get("/metrics", response_class=PlainTextResponse)
async def exposition(service: CurrentService) -> Response:
    """Metrics, in Prometheus's text format."""
    await metrics.restore_shared_files()
    return Response(metrics.exposition(service), media_type=CONTENT_TYPE_PLAIN_0_0_4)


def _verdict(service: Service, status: str, problem: str | None) -> Response:
    if problem:
        return OrjsonResponse({"error": problem}, 503, HEADERS[503])
    return OrjsonResponse({"status": status, "store": "up" if service.store_up else "down"})
