"""Models' figures beside the baselines', with intervals, as tables, JSON and plain sentences."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import orjson

from penchant.reports.report import Row, Table
from penchant_train.evaluation.cases import Case
from penchant_train.evaluation.metrics import NDCG, PAGE_AUC, PREDICTED, Metrics, interval, resampled

FORMAT = 1
MODELS = ("model", "second model")
LENGTHS = {"0": 0, "1-4": 1, "5-9": 5, "10-19": 10, "20-49": 20, "50-99": 50, "100+": 100}  # each one's least
WITH_INTERVALS = ("AUC", PAGE_AUC, NDCG, "MAP")
IN_TABLES = (*WITH_INTERVALS, "log loss", PREDICTED, "Precision@1", "Precision@10", "Recall@10", "HR@10")


@dataclass
class Estimate:
    value: float
    low: float
    high: float

    def text(self, with_interval: bool = True) -> str:
        bounds = f" ({self.low:.4f}-{self.high:.4f})" if with_interval else ""
        return "-" if math.isnan(self.value) else f"{self.value:.4f}{bounds}"

    @property
    def is_clear(self) -> bool:
        return self.low > 0 or self.high < 0

    def as_gap(self) -> str:
        return f"{self.value:+.4f} ({self.low:+.4f} to {self.high:+.4f})"

    @property
    def relation(self) -> str:
        """Of a gap between two recommenders."""
        return "beats" if self.low > 0 else "loses to" if self.high < 0 else "cannot be told from"


@dataclass
class Comparison:
    """Every recommender on one task. The dictionaries go by recommender, and then by metric."""

    title: str
    users: int
    headline: str  # the metric that decides
    overall: dict[str, dict[str, Estimate]]
    gaps: dict[str, dict[str, Estimate]]  # by model: its headline less each other recommender's
    by_history_length: dict[str, dict[str, Any]]

    @classmethod
    def of(cls, title: str, metrics: Mapping[str, Metrics], cases: Sequence[Case], seed: int) -> "Comparison":
        values = {name: measure(np.ones(len(cases))) for name, measure in metrics.items()}
        # One seed resamples the same users for all, so a gap's interval compares them user by user.
        draws = {name: resampled(measure, len(cases), seed) for name, measure in metrics.items()}
        headline = next(metric for metric in (PAGE_AUC, "AUC", NDCG) if metric in values[MODELS[0]])

        def estimate(name: str, metric: str) -> Estimate:
            return Estimate(values[name][metric], *interval([draw[metric] for draw in draws[name]]))

        def gap(name: str, other: str) -> Estimate:
            gaps = [a[headline] - b[headline] for a, b in zip(draws[name], draws[other], strict=True)]
            return Estimate(values[name][headline] - values[other][headline], *interval(gaps))

        group = np.digitize([len(case.seen) for case in cases], list(LENGTHS.values())) - 1
        return cls(
            title,
            len(cases),
            headline,
            {name: {metric: estimate(name, metric) for metric in values[name]} for name in metrics},
            {
                name: {other: gap(name, other) for other in metrics if other != name}
                for name in MODELS
                if name in metrics
            },
            {
                label: {"users": int(inside.sum())}
                | {name: measure(inside * 1.0) for name, measure in metrics.items()}
                for at, label in enumerate(LENGTHS)
                if (inside := group == at).any()
            },
        )

    def best_baseline(self) -> str:
        baselines = [name for name in self.overall if name not in MODELS]
        return max(baselines, key=lambda name: self.overall[name][self.headline].value)

    def clause(self, name: str, other: str) -> str:
        gap, article = self.gaps[name][other], "the first " * (other in MODELS)
        return f"{gap.relation} {article}{other} on {self.title}, by {self.headline} {gap.as_gap()}"

    def tables(self) -> list[Table]:
        overall: list[Row] = [
            {"": name} | {key: found[key].text(key in WITH_INTERVALS) for key in IN_TABLES if key in found}
            for name, found in self.overall.items()
        ]
        by_length: list[Row] = [
            {"events": label, "users": group["users"]}
            | {name: f"{group[name][self.headline]:.4f}".replace("nan", "-") for name in self.overall}
            for label, group in self.by_history_length.items()
        ]
        return [
            Table(f"On {self.title}: {self.users:,} users, with 95% intervals", overall),
            Table(f"{self.headline} by history length", by_length),
        ]


@dataclass
class Earnings:
    title: str
    users: int
    parts: dict[str, dict[str, Estimate]]  # by part of the first model, and then by metric

    def table(self) -> Table:
        ordered = sorted(self.parts.items(), key=lambda part: -part[1]["AUC"].value)
        rows: list[Row] = [{"": part} | {name: own[name].as_gap() for name in own} for part, own in ordered]
        note = "The loss when the model is asked without that part. Parts that overlap may each earn little."
        return Table(f"What each part earns, on {self.title}: {self.users:,} users", rows, note)


@dataclass
class Evaluation:
    model: str
    version: int
    held_out: str | None  # None if no event is later than the training
    second: dict[str, Any] | None = None  # the second model's name and version
    users: int = 0  # who have a held-out event
    warnings: list[str] = field(default_factory=list)
    click: dict[str, Comparison] = field(default_factory=dict)  # on impressions, or by kind of negative
    goals: dict[str, Comparison] = field(default_factory=dict)
    top_n: Comparison | None = None  # None if nobody went on to a new item
    top_n_with_repeats: Comparison | None = None  # None if nobody went back to an old one
    earnings: Earnings | None = None
    validation: dict[str, dict[str, float]] = field(default_factory=dict)  # by model, if nothing is held out
    verdict: str = ""

    def json(self) -> str:
        return orjson.dumps({"format": FORMAT, **asdict(self)}, option=orjson.OPT_INDENT_2).decode()

    def text(self) -> str:
        heading = f"{self.model} version {self.version}"
        if self.second:
            heading += f", and as the second model {self.second['model']} version {self.second['version']}"
        if self.held_out:
            heading += f", on {self.held_out} ({self.users:,} users)"
        comparisons = filter(
            None, [*self.click.values(), *self.goals.values(), self.top_n, self.top_n_with_repeats]
        )
        tables = [table for comparison in comparisons for table in comparison.tables()]
        tables += [self.earnings.table()] if self.earnings else []
        names = dict.fromkeys(name for found in self.validation.values() for name in found)
        if rows := [
            {"": name} | {model: found.get(name) for model, found in self.validation.items()}
            for name in names
            if name.endswith(("auc", "log_loss"))
        ]:
            tables.append(Table("Validation figures, from training", rows, digits=4))
        return "\n\n".join([heading, *(table.text() for table in tables), self.verdict])


def verdict(tasks: Sequence[Comparison]) -> str:
    """Each model against the best baseline at each task, and then the second against the first."""
    sentences = []
    for name in tasks[0].gaps:
        rivals = [(task, task.best_baseline()) for task in tasks]
        wins = sum(task.gaps[name][rival].low > 0 for task, rival in rivals)
        outcome = "beats the" if wins == len(tasks) else "does not beat all the"
        details = "; and it ".join(task.clause(name, rival) for task, rival in rivals)
        sentences.append(f"The {name} {outcome} baselines. Against the best of them, it {details}.")
    first, second = MODELS
    if second in tasks[0].gaps:
        sentences.append(f"The {second} {'; and it '.join(task.clause(second, first) for task in tasks)}.")
    return "\n".join(sentences)
