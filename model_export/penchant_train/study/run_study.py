"""`penchant study` from end to end."""

from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

from penchant.errors import UserError
from penchant.reports.report import Report, Section, Table
from penchant_train.evaluation.cases import draw_cases
from penchant_train.evaluation.holdout import Holdout
from penchant_train.study import interest, ladder, models
from penchant_train.study.runs import Runs, Unfinished
from penchant_train.training.pipeline import configure_torch

PARTS = {"ladder": ladder.section, "models": models.section, "interest": interest.section}
MOST_SCORES = 12_000_000  # ranked users times items, for each of the many models


def run_study(
    holdout: Holdout,
    out: Path,
    only: Collection[str] = (),
    seeds: int = 3,
    device: str = "cpu",
    choices: Mapping[str, Any] | None = None,
    users: int | None = None,
    ranked_users: int | None = None,
    say: Callable[[str], None] = lambda line: None,
) -> Report:
    """Work out the parts in `only`, or all. The report also holds any other that `out` has runs for."""
    try:
        (out / "runs").mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"cannot write to {out}: {error.strerror}. Choose another --out") from error
    configure_torch(holdout.past)
    # So that the first training's time does not include torch's late imports, or waking a GPU.
    torch.optim.AdamW([torch.zeros(1, device=device)])
    cases = draw_cases(holdout, users, ranked_users, most_scores=MOST_SCORES)
    runs = Runs(out / "runs", holdout, cases, dict(choices or {}), seeds, device, say)
    sections = {name: make(runs) for name, make in PARTS.items() if not only or name in only}
    runs.may_work = False
    with FileLock(out / "runs" / "report.lock"):
        for name in PARTS.keys() - sections.keys():
            with suppress(Unfinished):
                sections[name] = PARTS[name](runs)
        report = Report(
            "Penchant study", [_setting(runs), *(sections[name] for name in PARTS if name in sections)]
        )
        say(f"The report is in {report.save(out)}")
    return report


def _setting(runs: Runs) -> Section:
    past, cases = runs.holdout.past, runs.cases
    facts = {
        "training rows": f"{len(past.item):,}",
        "items": f"{len(past.items.vocabulary.ids):,}",
        "held out": runs.holdout.description,
        "users evaluated": f"{len(cases.asked):,} of {cases.population:,}",
        "trainings of each model": str(runs.seeds),
        "trained on": runs.device,
        **{name: str(value) for name, value in runs.choices.items()},
    }
    rows = [{"setting": name, "value": value} for name, value in facts.items()]
    return Section("The data", [Table("No model saw the held-out events", rows)])
