"""The Prometheus metrics. No label takes a caller's text."""

import os
from functools import cache
from pathlib import Path
from typing import NamedTuple

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Histogram,
    ProcessCollector,
    disable_created_metrics,
    generate_latest,
    values,
)
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.registry import Collector

SHARED_FOLDER = "PROMETHEUS_MULTIPROC_DIR"
NO_MODEL = "none"  # the request needed no model, or was refused before one was chosen
UNKNOWN = "unknown"  # shared by all wrong model names, and by all wrong paths
STAGES = ("queue", "history", "encode", "score")

SECONDS = (
    *(0.000025, 0.00005, 0.0001, 0.00025, 0.0005, 0.001, 0.0015, 0.0025, 0.005, 0.0075),
    *(0.01, 0.015, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10),
)
TENTHS = tuple(tenth / 10 for tenth in range(1, 11))
PROBABILITIES = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, *TENTHS)

_reopened = 0


def _file_number() -> int:
    """Names this worker's files in the shared folder. When it changes, the library opens new ones."""
    return os.getpid() + (_reopened << 32)


if SHARED_FOLDER in os.environ:
    values.ValueClass = values.MultiProcessValue(_file_number)
disable_created_metrics()
_registry = CollectorRegistry()
ProcessCollector(registry=_registry)


def _counter(name: str, meaning: str, *labels: str) -> Counter:
    return Counter(name, meaning, labels, registry=_registry)


def _histogram(name: str, meaning: str, buckets: tuple[float, ...], *labels: str) -> Histogram:
    return Histogram(name, meaning, labels, buckets=buckets, registry=_registry)


REQUESTS = _counter("penchant_requests_total", "Requests answered", "route", "model", "status")
REQUEST_SECONDS = _histogram("penchant_request_seconds", "From arrival to reply", SECONDS, "route", "model")
STAGE_SECONDS = _histogram("penchant_stage_seconds", "Time in each stage", SECONDS, "model", "stage")
REFUSALS = _counter("penchant_refusals_total", "Requests turned down", "reason")
CANDIDATES = _counter("penchant_candidates_total", "Candidates that callers sent", "model")
UNKNOWN_ITEMS = _counter("penchant_unknown_items_total", "Candidates that the model lacks", "model")
COLD_USERS = _counter("penchant_cold_users_total", "Replies for a user with no history", "model")
DEGRADED = _counter("penchant_degraded_total", "Replies made while the store was down or emptied", "model")
SCORES = _histogram("penchant_score", "One score drawn at random from each reply", PROBABILITIES, "model")
EVENTS = _counter("penchant_events_total", "Events accepted")
WRITE_FAILURES = _counter("penchant_store_write_failures_total", "Writes that the store refused or missed")
UNREAD_EVENTS = _counter("penchant_unread_events_total", "Events whose behaviour no serving model reads")
UNKNOWN_CONTEXT = _counter("penchant_unknown_context_total", "Pages with a context name that no model reads")
SHOWN_ITEMS = _counter("penchant_shown_items_total", "Items in new impressions", "model")
CLICKS = _counter("penchant_clicks_total", "Items shown that were clicked", "model")
PREDICTED_CLICKS = _counter(
    "penchant_predicted_clicks_total", "The click rates of items shown, summed", "model"
)
OUTCOMES = _counter(
    "penchant_outcomes_total", "Items shown that another outcome followed", "model", "outcome"
)
PREDICTED_OUTCOMES = _counter(
    "penchant_predicted_outcomes_total",
    "Its chances within the attribution window, summed",
    "model",
    "outcome",
)
MODEL_SWAPS = _counter("penchant_model_swaps_total", "Changes of the version served", "model")
MODEL_REJECTIONS = _counter("penchant_model_rejections_total", "Versions that failed their checks", "model")
SHADOW_REQUESTS = _counter(
    "penchant_shadow_requests_total", "Shadow runs: compared, skipped or failed", "model", "shadow", "outcome"
)
SHADOW_SECONDS = _histogram(
    "penchant_shadow_seconds", "Each side's time on the same request", SECONDS, "model", "shadow", "side"
)
SHADOW_AGREEMENT = _histogram(
    "penchant_shadow_agreement", "Share of the best items that both sides pick", TENTHS, "model", "shadow"
)
SHADOW_SCORE_GAP = _histogram(
    "penchant_shadow_score_gap", "Mean distance between their scores", PROBABILITIES, "model", "shadow"
)


class ModelSeries(NamedTuple):
    stages: tuple[Histogram, ...]
    candidates: Counter
    unknown_items: Counter
    cold_users: Counter
    degraded: Counter
    scores: Histogram
    swaps: Counter
    rejections: Counter


@cache
def of_model(name: str) -> ModelSeries:
    """Looked up once: `labels` costs more than the observation itself."""
    for quality in (SHOWN_ITEMS, CLICKS, PREDICTED_CLICKS):
        quality.labels(name)  # from zero, so that a model with no click has a rate
    return ModelSeries(
        stages=tuple(STAGE_SECONDS.labels(name, stage) for stage in STAGES),
        candidates=CANDIDATES.labels(name),
        unknown_items=UNKNOWN_ITEMS.labels(name),
        cold_users=COLD_USERS.labels(name),
        degraded=DEGRADED.labels(name),
        scores=SCORES.labels(name),
        swaps=MODEL_SWAPS.labels(name),
        rejections=MODEL_REJECTIONS.labels(name),
    )


@cache
def of_request(route: str, model: str, status: int) -> tuple[Counter, Histogram]:
    return REQUESTS.labels(route, model, status), REQUEST_SECONDS.labels(route, model)


async def restore_shared_files() -> None:
    """If a cleaner of temporary files has removed this worker's, count from zero in new ones."""
    global _reopened
    if folder := os.environ.get(SHARED_FOLDER):
        files = [Path(folder, f"{kind}_{_file_number()}.db") for kind in ("counter", "histogram")]
        if not all(map(Path.exists, files)):
            files[0].parent.mkdir(0o700, exist_ok=True)
            _reopened += 1
            EVENTS.inc(0)  # any write opens them


def exposition(gauges: Collector) -> bytes:
    """Totals over all workers, then the gauges of the one that answers."""
    totals = MultiProcessCollector(None) if SHARED_FOLDER in os.environ else _registry
    return generate_latest(totals) + generate_latest(gauges)
