"""The server's own stage times during a run: the difference between two readings of /metrics."""

from prometheus_client.parser import text_string_to_metric_families

from penchant_bench.load.api import Api

HISTOGRAM = "penchant_stage_seconds"
STAGES = ("queue", "history", "encode", "score")

Reading = dict[tuple[str, str, str, str], float]  # by model, stage, part of the histogram and bucket


def read_stages(api: Api) -> Reading:
    return {
        (
            sample.labels["model"],
            sample.labels["stage"],
            sample.name,
            sample.labels.get("le", ""),
        ): sample.value
        for family in text_string_to_metric_families(api.call("GET", "/metrics").text)
        if family.name == HISTOGRAM
        for sample in family.samples
    }


def mean_milliseconds(before: Reading, after: Reading) -> dict[tuple[str, str], float]:
    """By model and stage. Empty if a counter fell, which means that two different processes answered."""
    if any(after.get(series, 0) < value for series, value in before.items()):
        return {}
    gain = {series: value - before.get(series, 0) for series, value in after.items()}
    return {
        (model, stage): 1000 * gain[model, stage, f"{HISTOGRAM}_sum", ""] / count
        for (model, stage, part, _), count in gain.items()
        if part == f"{HISTOGRAM}_count" and count
    }
