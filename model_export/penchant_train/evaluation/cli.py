"""The commands that measure quality. They import the heavy libraries only when they run."""

import sys
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

import typer

from penchant.cli import options

app = typer.Typer()

Events = Annotated[Path, typer.Option(metavar="FILE", help="The log. With --test or --pairs, the past.")]
Test = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE", help="The future. Default: each user's last event, or the newest impressions."
    ),
]
Pairs = Annotated[
    Path | None, typer.Option(metavar="FILE", help="The future as user_id, positive, negative.")
]
Items = Annotated[Path | None, typer.Option(metavar="FILE", help="item_id, category and other attributes.")]
Users = Annotated[
    int | None,
    typer.Option(min=1, metavar="N", help="Evaluate a sample of this many users. Default: 25,000."),
]
RankedUsers = Annotated[
    int | None,
    typer.Option(
        min=1,
        metavar="N",
        help="Rank every item for this many of them. Default: --users, else by the catalogue.",
    ),
]
say = partial(print, file=sys.stderr)


@app.command()
def evaluate(
    model: Annotated[Path, typer.Argument(help="MODELS/name, or MODELS/name/version.")],
    events: Events,
    test: Test = None,
    pairs: Pairs = None,
    items: Items = None,
    format: options.FormatOption = None,
    column: options.ColumnOption = None,
    encoding: options.EncodingOption = None,
    date_order: options.DateOrderOption = None,
    users: Users = None,
    ranked_users: RankedUsers = None,
    seed: Annotated[int, typer.Option(min=0, help="For the sample, the negatives and the intervals.")] = 0,
    engine: Annotated[Literal["auto", "fused", "onnx"], typer.Option(help="As in `serve`.")] = "auto",
    device: Annotated[Literal["auto", "cpu", "cuda"], typer.Option(help="As in `serve`.")] = "auto",
    json: Annotated[bool, typer.Option("--json", help="Print JSON instead of tables.")] = False,
) -> None:
    """Measure a model on held-out events, beside popularity and collaborative filtering."""
    from penchant.model import Model
    from penchant_train.dataset import Sources
    from penchant_train.evaluation import findings

    sources = Sources(events, items, layout=options.layout(format, column, encoding, date_order))
    served = Model.load(model, engine=engine, device=device)
    found = findings.evaluate(served, sources, test, pairs, users, ranked_users, seed, say)
    print(found.json() if json else found.text())
