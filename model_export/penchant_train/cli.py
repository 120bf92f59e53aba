"""The commands that make a bundle. They import torch only when they run."""

import json
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from penchant.cli import options
from penchant.cli.pruning import KeepVersions, remove_old_versions
from penchant_train.evaluation import cli as quality
from penchant_train.evaluation.cli import Behaviors, Config, Device, Epochs, Items
from penchant_train.models.kinds import KINDS

if TYPE_CHECKING:
    from penchant.files import Layout

app = typer.Typer()
app.add_typer(quality.app)

OUT = typer.Option(metavar="MODELS", help="The folder or s3://bucket/prefix to publish <name>/<version>/ in.")
Out = Annotated[Path, OUT]
Name = Annotated[str | None, typer.Option(help="The model's name. Default: its kind.")]
Events = Annotated[
    list[Path], typer.Option(metavar="FILE", help="The log: a file, a folder or a glob. Repeat it for more.")
]
Ids = Annotated[Path | None, typer.Option(metavar="FILE", help="One id a line, in row order.")]
Force = Annotated[
    bool, typer.Option("--force", help="Publish without comparing it with the serving version.")
]
Features = list[str] | None
FEATURE = "COLUMN[:KIND]"


@app.command()
@options.reads_files
@options.takes_feedback
def train(
    layout: "Layout",
    feedback: dict[str, Any],
    events: Events,
    model: Annotated[str | None, typer.Option(metavar="KIND", help=f"One of {', '.join(KINDS)}.")] = None,
    out: Annotated[Path | None, OUT] = None,
    start: Annotated[
        Path | None,
        typer.Option(
            "--from",
            metavar="MODELS/NAME",
            help="Go on from its serving version. It gives the recipe, the features, --out and --name.",
        ),
    ] = None,
    force: Force = False,
    keep_versions: KeepVersions = None,
    items: Items = None,
    users: Annotated[list[Path] | None, typer.Option(metavar="FILE", help="user_id and attributes.")] = None,
    name: Name = None,
    behaviors: Behaviors = None,
    target: Annotated[
        str | None, typer.Option(metavar="BEHAVIOR", help="Predict this one, and read all. Default: clicks.")
    ] = None,
    goal: Annotated[
        Features,
        typer.Option(metavar="BEHAVIOR", help="Also give the chance of this one. Repeat it for more."),
    ] = None,
    context: Annotated[
        Features,
        typer.Option(
            metavar=FEATURE, help="A column that requests will send. KIND: categorical, numeric or multi."
        ),
    ] = None,
    item_feature: Annotated[
        Features, typer.Option(metavar=FEATURE, help="An item column to learn from. KIND may also be vector.")
    ] = None,
    user_feature: Annotated[
        Features, typer.Option(metavar=FEATURE, help="A user column to learn from.")
    ] = None,
    candidate_feature: Annotated[
        Features, typer.Option(metavar=FEATURE, help="A column that requests will send for each candidate.")
    ] = None,
    text: Annotated[
        Features, typer.Option(metavar="COLUMN", help="An item column of words, such as title, to read.")
    ] = None,
    text_model: Annotated[
        str | None,
        typer.Option(metavar="NAME_OR_FOLDER", help="The model that reads --text. Default: an English one."),
    ] = None,
    history_length: Annotated[
        int | None, typer.Option(metavar="T", help="The newest events to read.")
    ] = None,
    evolution: Annotated[
        Literal["augru", "scan", "agru", "aigru", "gru"] | None,
        typer.Option(help="DIEN's second GRU. Default: augru. scan is much faster to serve."),
    ] = None,
    signals: Annotated[
        bool | None,
        typer.Option("--signals/--no-signals", help="Live counts, click rates and ages. Default: with."),
    ] = None,
    allow_leak: Annotated[
        bool, typer.Option("--allow-leak", help="Train even on a column that gives the label away.")
    ] = False,
    allow_varying_context: Annotated[
        bool,
        typer.Option("--allow-varying-context", help="Train even on a context that varies within pages."),
    ] = False,
    popularity_prior: Annotated[
        bool | None,
        typer.Option(
            "--popularity-prior/--no-popularity-prior",
            help="Without it, scores measure personal fit alone and mark best-sellers down. Default: with.",
        ),
    ] = None,
    nonclicks_kept: Annotated[
        float | None,
        typer.Option(metavar="SHARE", help="If the log kept only a share of its non-clicks, that share."),
    ] = None,
    epochs: Epochs = None,
    seed: Annotated[int | None, typer.Option(help="The same seed gives the same model. Default: 0.")] = None,
    config: Config = None,
    device: Device = "auto",
) -> None:
    """Train a model on a log, validate it, and publish it unless it is worse than the serving one."""
    from penchant_train.data.loading import Sources
    from penchant_train.models.recipe import read_choices
    from penchant_train.training import pipeline

    sources = Sources(
        events,
        items,
        users,
        layout,
        behaviors=quality.listed(behaviors),
        context=context or (),
        item_features=item_feature or (),
        user_features=user_feature or (),
        target=target,
        text=text or (),
        text_model=text_model,
        candidate_features=candidate_feature or (),
        goals=goal or (),
        feedback=feedback,
    )
    flags = {
        "history_length": history_length,
        "evolution": evolution,
        "signals": signals,
        "allow_leak": allow_leak or None,
        "allow_varying_context": allow_varying_context or None,
        "popularity_prior": popularity_prior,
        "nonclicks_kept": nonclicks_kept,
        "epochs": epochs,
        "seed": seed,
    }
    choices = read_choices(config, **flags)
    made = pipeline.train(sources, model, out, name, device, start=start, force=force, **choices)
    _report(keep_versions, **made)


@app.command()
def export(
    checkpoint: Path, out: Out, name: Name = None, force: Force = False, keep_versions: KeepVersions = None
) -> None:
    """Publish a checkpoint that `train` saved."""
    from penchant.bundles.repository.storage import storage_of
    from penchant_train.export.publishing import export
    from penchant_train.models.scorer import Scorer

    with tempfile.TemporaryDirectory() as scratch:
        file = storage_of(checkpoint).fetch_file(checkpoint, Path(scratch))
        _report(keep_versions, export(Scorer.load(file), out, name, force=force, checkpoint=file))


@app.command("import")
def import_checkpoint(
    checkpoint: Path,
    layout: Annotated[Literal["plain"], typer.Option("--from", help="The checkpoint's layout.")],
    out: Out,
    name: Name = None,
    history_length: Annotated[int, typer.Option(metavar="T", help="The newest events to read.")] = 100,
    item_vocabulary: Ids = None,
    user_vocabulary: Ids = None,
    ids_are_rows: Annotated[bool, typer.Option("--ids-are-rows", help="An id is its row number.")] = False,
    force: Force = False,
    keep_versions: KeepVersions = None,
) -> None:
    """Publish a DIEN that was trained elsewhere."""
    from penchant_train.importers.plain import import_plain

    vocabularies = item_vocabulary, user_vocabulary
    bundle = import_plain(checkpoint, out, name, history_length, *vocabularies, ids_are_rows, force)
    _report(keep_versions, bundle)


def _report(keep_versions: int | None, bundle: Path | str, **more: Any) -> None:
    """Print what was made, and exit 3 if it is held back."""
    from penchant.bundles.repository.layout import address
    from penchant_train.export.gate import raise_if_held, verdict_in

    bundle = Path(bundle)
    if (verdict := verdict_in(bundle)) and verdict.against:
        more["verdict"] = verdict.model_dump()
    print(json.dumps({"bundle": address(bundle), **more}, indent=2), flush=True)
    remove_old_versions(bundle, keep_versions)
    raise_if_held(bundle)
