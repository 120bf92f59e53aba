"""A load test's results as tables."""

from collections.abc import Sequence

from penchant.reports.report import Row, Table
from penchant_bench.load.outcome import Replies, percentile
from penchant_bench.load.stages import STAGES
from penchant_bench.load.thresholds import Thresholds
from penchant_bench.load.trial import LoadTrial


def of_trial(trial: LoadTrial) -> list[Table]:
    outcome = trial.outcome
    by_model = [
        {"model": model}
        | _cells(tally, outcome.seconds)
        | {f"{stage} ms": trial.stage_ms.get((model, stage)) for stage in STAGES}
        for model, tally in outcome.by_model().items()
    ]
    tallies = {**dict(sorted(outcome.tallies.items())), "all": outcome.total}
    by_call = [{"request": name} | _cells(tally, outcome.seconds) for name, tally in tallies.items()]
    note = "The last four are the server's own means, from /metrics."
    if not trial.stage_ms:
        note = "/metrics gave no stage times: it is hidden, or different replicas answered."
    counted = "Latency counts from when a request was due." if trial.rate else ""
    tables = [Table(f"By model, {_pace(trial)}", by_model, note), Table("By request", by_call, counted)]
    if outcome.faults:
        rows: list[Row] = [
            dict(zip(("request", "fault", "count"), fault, strict=True)) for fault in outcome.faults
        ]
        tables.append(Table("Failures", rows))
    return tables


def of_search(trials: Sequence[LoadTrial], thresholds: Thresholds) -> Table:
    rows = [
        {"pace": _pace(trial)}
        | _cells(trial.outcome.total, trial.outcome.seconds)
        | {"met": not thresholds.missed_by(trial.outcome) if trial.rate else None}
        | {"generator was a limit": bool(trial.outcome.generator_limits())}
        for trial in trials
    ]
    return Table("The search", rows)


def _pace(trial: LoadTrial) -> str:
    return f"at {trial.rate:,.1f} requests a second" if trial.rate else "as fast as replies come"


def _cells(tally: Replies, seconds: float) -> Row:
    return {
        "requests": tally.requests,
        "failed": tally.failed,
        "served/s": (tally.requests - tally.failed) / seconds,
        **{f"p{percent} ms": percentile(tally.latencies, percent) for percent in (50, 95, 99)},
    }
