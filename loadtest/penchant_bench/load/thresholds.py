"""Whether a trial met the user's thresholds, and the search for the highest rate that does."""

from collections.abc import Callable
from dataclasses import dataclass

from penchant_bench.load.outcome import Outcome, percentile
from penchant_bench.load.trial import LoadTrial


@dataclass(frozen=True)
class Thresholds:
    p99_ms: float | None = None
    failure_share: float = 0.0
    least_rate: float = 0.0

    def missed_by(self, outcome: Outcome) -> list[str]:
        """Of latency and failures. Each model is judged apart, so that a fast one cannot hide a slow one."""
        total = outcome.total
        if not total.requests:
            return ["no request was sent"]
        missed = []
        if total.failed > self.failure_share * total.requests:
            missed.append(f"{total.failed:,} of {total.requests:,} requests failed")
        for name, tally in {**outcome.by_model(), "all requests": total}.items():
            p99 = percentile(tally.latencies, 99)
            if self.p99_ms is not None and p99 is not None and p99 > self.p99_ms:
                missed.append(f"the p99 of {name} is {p99:g} ms, over {self.p99_ms:g}")
        return missed

    def too_slow(self, rate: float) -> list[str]:
        slow = rate < self.least_rate
        return [f"{rate:,.1f} requests a second is under {self.least_rate:,g}"] if slow else []


def search(
    run: Callable[[float], LoadTrial], thresholds: Thresholds, steps: int
) -> tuple[list[LoadTrial], LoadTrial | None]:
    """Every trial, and the best that met the thresholds. It bisects below a closed loop's rate."""
    trials, best = [run(0)], None
    low, high = 0.0, trials[0].outcome.throughput
    for _ in range(steps if high else 0):
        trials.append(trial := run((low + high) / 2))
        if thresholds.missed_by(trial.outcome):
            high = trial.rate
        else:
            low, best = trial.rate, trial
    return trials, best
