"""The commands that measure quality. They import the heavy libraries only when they run."""

import sys
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from penchant.cli import options
from penchant.errors import UserError

if TYPE_CHECKING:
    from penchant.files import Layout

app = typer.Typer()

Events = Annotated[
    list[Path], typer.Option(metavar="FILE", help="The log. With --test or --pairs, the past.")
]
Test = Annotated[Path | None, typer.Option(metavar="FILE", help="The future, as events or impressions.")]
Pairs = Annotated[
    Path | None, typer.Option(metavar="FILE", help="The future as user_id, positive, negative.")
]
Items = Annotated[
    list[Path] | None, typer.Option(metavar="FILE", help="item_id, category, title and other attributes.")
]
Users = Annotated[
    int | None,
    typer.Option(min=1, metavar="N", help="Evaluate a sample of this many users. Default: 25,000."),
]
RankedUsers = Annotated[
    int | None,
    typer.Option(
        min=1,
        metavar="N",
        help="Rank every item for this many of them. Default: --users, else by the log's size.",
    ),
]
Features = Annotated[list[str] | None, typer.Option(metavar="COLUMN[:KIND]", help="As in `train`.")]
Behaviors = Annotated[str | None, typer.Option(metavar="A,B", help="Keep only these. Default: all.")]
Epochs = Annotated[int | None, typer.Option(help="At most. Default: by the log's size.")]
Config = Annotated[Path | None, typer.Option(metavar="RECIPE.toml", help="Settings. Flags override it.")]
Device = Annotated[Literal["auto", "cpu", "cuda"], typer.Option(help="Where to run the model.")]


def listed(names: str | None) -> tuple[str, ...] | None:
    return tuple(map(str.strip, names.split(","))) if names else None


def say(line: str) -> None:
    print(line, file=sys.stderr)


class StudyPart(StrEnum):
    ladder = "ladder"
    models = "models"
    interest = "interest"


@app.command()
@options.reads_files
@options.takes_feedback
def evaluate(
    layout: "Layout",
    feedback: dict[str, Any],
    model: Annotated[Path, typer.Argument(help="MODELS/name, or MODELS/name/version.")],
    events: Events,
    second: Annotated[Path | None, typer.Argument(help="A model to compare it with.")] = None,
    test_from: Annotated[
        str | None,
        typer.Option(metavar="TIME", help="Where the future begins. Default: after what was trained on."),
    ] = None,
    test: Test = None,
    pairs: Pairs = None,
    items: Items = None,
    users: Users = None,
    ranked_users: RankedUsers = None,
    seed: Annotated[int, typer.Option(min=0, help="For the sample, the negatives and the intervals.")] = 0,
    engine: Annotated[Literal["auto", "fused", "onnx"], typer.Option(help="As in `serve`.")] = "auto",
    device: Device = "auto",
    json: Annotated[bool, typer.Option("--json", help="Print JSON instead of tables.")] = False,
) -> None:
    """Measure a model on later events than it trained on, beside simple baselines."""
    from penchant.records.timestamps import moment
    from penchant.scoring.model import Model
    from penchant_train.data.loading import Sources
    from penchant_train.evaluation.evaluate import evaluate

    try:
        start = moment(test_from)
    except UserError as error:
        raise UserError(f"--test-from: {error}") from None
    sources = Sources(events, items, layout=layout, feedback=feedback)
    models = [Model.load(path, engine=engine, device=device) for path in filter(None, (model, second))]
    found = evaluate(models, sources, test, pairs, start, users, ranked_users, seed, say)
    print(found.json() if json else found.text())


@app.command()
@options.reads_files
@options.takes_feedback
def study(
    layout: "Layout",
    feedback: dict[str, Any],
    events: Events,
    out: Annotated[
        Path,
        typer.Option(metavar="DIR", help="For the report, and the finished runs that a repeat takes up."),
    ],
    items: Items = None,
    test: Test = None,
    pairs: Pairs = None,
    behaviors: Behaviors = None,
    context: Features = None,
    item_feature: Features = None,
    only: Annotated[
        list[StudyPart] | None, typer.Option(help="Work out this part alone. Repeat it for more.")
    ] = None,
    seeds: Annotated[int, typer.Option(min=1, help="How often to train each model.")] = 3,
    epochs: Epochs = None,
    config: Config = None,
    device: Device = "auto",
    users: Users = None,
    ranked_users: RankedUsers = None,
) -> None:
    """Repeat the published experiments on a log: DIEN's ablation, every model, and evolving interest."""
    from penchant_train.data.loading import Sources
    from penchant_train.evaluation.holdout import load_holdout
    from penchant_train.models.recipe import read_choices, recipe_for
    from penchant_train.study.run_study import run_study
    from penchant_train.training.pipeline import torch_device

    choices = read_choices(config, epochs=epochs)
    recipe_for("dien", **choices)  # refuse a bad setting before the long work
    where = torch_device(device)
    sources = Sources(
        events, items, None, layout, listed(behaviors), context or (), item_feature or (), feedback=feedback
    )
    holdout = load_holdout(sources, test, pairs, say)
    report = run_study(holdout, out, only or (), seeds, where, choices, users, ranked_users, say)
    print("\n\n".join(f"# {section.title}\n\n{section.text()}" for section in report.sections))
