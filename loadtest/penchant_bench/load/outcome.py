"""What one run of locust found. It is counted in histograms, so that workers' parts add up."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

PLAN_FILE, OUTCOME_FILE = "plan.json", "outcome.json"  # passed between `penchant load` and locust
REPLY_SECONDS = 10
BUSY_CORE = 0.9
LATE_MS = 2.0  # gevent's timers alone can be a millisecond late


def bucket(milliseconds: float) -> float:
    """Three significant figures. Locust's whole milliseconds would hide the fast models' latency."""
    return float(f"{milliseconds:.3g}")


def percentile(histogram: Counter[float], percent: float) -> float | None:
    left = histogram.total() * percent / 100
    for value in sorted(histogram):
        if (left := left - histogram[value]) <= 1e-9:
            return value
    return None


@dataclass
class Replies:
    latencies: Counter[float] = field(default_factory=Counter)
    failed: int = 0

    @property
    def requests(self) -> int:
        return self.latencies.total()

    @classmethod
    def of(cls, parts: Iterable["Replies"]) -> "Replies":
        total = cls()
        for part in parts:
            total.latencies += part.latencies
            total.failed += part.failed
        return total


@dataclass
class GeneratorUsage:
    """One generator process's CPU time, and how late it sent requests."""

    cpu_seconds: float = 0.0
    seconds: float = 0.0
    lateness: Counter[float] = field(default_factory=Counter)  # ms, of requests that found a free connection
    queued: int = 0  # requests that were due while every connection was in use

    def to_plain(self) -> dict[str, Any]:
        return {**vars(self), "lateness": list(self.lateness.items())}

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> "GeneratorUsage":
        return cls(plain["cpu_seconds"], plain["seconds"], Counter(dict(plain["lateness"])), plain["queued"])


@dataclass
class Outcome:
    tallies: dict[str, Replies]  # by the name of the call
    faults: list[tuple[str, str, int]]  # the call, what was wrong, and how often
    usages: list[GeneratorUsage]

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> "Outcome":
        tallies = {name: Replies(Counter(dict(times)), failed) for name, times, failed in plain["tallies"]}
        return cls(tallies, plain["faults"], list(map(GeneratorUsage.from_plain, plain["usages"])))

    @property
    def total(self) -> Replies:
        return Replies.of(self.tallies.values())

    @property
    def seconds(self) -> float:
        return max(usage.seconds for usage in self.usages)

    @property
    def throughput(self) -> float:
        """Successes a second."""
        return (self.total.requests - self.total.failed) / self.seconds

    def by_model(self) -> dict[str, Replies]:
        model_of = {name: name.partition(" ")[2] for name in self.tallies}
        return {
            model: Replies.of(tally for name, tally in self.tallies.items() if model_of[name] == model)
            for model in sorted(filter(None, set(model_of.values())))
        }

    def generator_limits(self) -> list[str]:
        """Why the figures may describe the generator, and not the server."""
        limits = []
        busiest = max(usage.cpu_seconds / usage.seconds for usage in self.usages if usage.seconds)
        if busiest > BUSY_CORE:
            limits.append(f"it used {busiest:.0%} of its core. Add --processes, or run it elsewhere")
        late = percentile(sum((usage.lateness for usage in self.usages), Counter()), 99) or 0
        if late > max(LATE_MS, (percentile(self.total.latencies, 99) or 0) / 2):
            limits.append(
                f"it was {late:g} ms late at p99, which is most of the latency. Give it a free core"
            )
        queued = sum(usage.queued for usage in self.usages) / max(self.total.requests, 1)
        if queued > 0.01:
            limits.append(
                f"{queued:.0%} of requests waited for a connection. Unless the server was past its capacity, "
                "add --connections"
            )
        return limits
