"""A request's stages, as the Server-Timing header and as OpenTelemetry spans."""

import time
from collections.abc import Sequence

from opentelemetry import trace
from starlette.applications import Starlette

from penchant.serving.metrics import STAGES
from penchant.serving.scoring import Result

SERVER_TIMING = ", ".join(f"{stage};dur=%.3f" for stage in STAGES)


def report_stages(result: Result, app: Starlette) -> dict[str, str]:
    """Add the stages to the current trace, if one is recorded, and return them as a header."""
    if (span := trace.get_current_span()).is_recording():
        span.set_attributes({"penchant.model": result.model.name, "penchant.version": result.model.version})
        _add_spans(_tracer(app), result.seconds)
    return {"server-timing": SERVER_TIMING % tuple([seconds * 1000 for seconds in result.seconds])}


def _add_spans(tracer: trace.Tracer, stage_seconds: Sequence[float]) -> None:
    """Made afterwards and laid end to end, so that scoring pays nothing when nobody traces."""
    moment = time.time_ns() - int(sum(stage_seconds) * 1e9)
    for stage, seconds in zip(STAGES, stage_seconds, strict=True):
        span = tracer.start_span(stage, start_time=moment)
        moment += int(seconds * 1e9)
        span.end(moment)


def _tracer(app: Starlette) -> trace.Tracer:
    """That of OpenTelemetry's middleware, which may have been given a provider other than the global one."""
    layer: object = app.middleware_stack
    while layer is not None and not hasattr(layer, "tracer"):
        layer = getattr(layer, "app", None)
    return getattr(layer, "tracer", None) or trace.get_tracer("penchant")
