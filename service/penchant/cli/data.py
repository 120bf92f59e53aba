"""`penchant ingest` and `penchant dump`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from penchant.cli.options import reads_files
from penchant.errors import UserError

if TYPE_CHECKING:
    from penchant.datafiles import Layout

app = typer.Typer()

PATIENCE_SECONDS = 30.0  # nobody's page view waits for these commands

StoreOption = Annotated[
    str | None,
    typer.Option(
        "--store",
        metavar="URL",
        help="redis://... or sqlite:///PATH. [default: PENCHANT_STORE, else penchant.db]",
    ),
]
NamespaceOption = Annotated[
    str,
    typer.Option(metavar="NAME", envvar="PENCHANT_NAMESPACE", help="Keeps data sets apart in one store."),
]


@app.command()
@reads_files
def ingest(
    layout: "Layout",
    files: Annotated[
        list[Path] | None,
        typer.Argument(metavar="FILE...", help="Events: files, folders or globs, in CSV, JSON or Parquet."),
    ] = None,
    items: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="Items to merge into the live catalogue.")
    ] = None,
    store: StoreOption = None,
    namespace: NamespaceOption = "default",
    keep_events: Annotated[
        int | None,
        typer.Option(
            metavar="N", envvar="PENCHANT_KEEP_EVENTS", help="Keep only each user's newest N events."
        ),
    ] = None,
    expire_idle_days: Annotated[
        float | None,
        typer.Option(
            metavar="DAYS",
            envvar="PENCHANT_EXPIRE_IDLE_DAYS",
            help="Drop a user who gets no new event for this long.",
        ),
    ] = None,
) -> None:
    """Load events or items into a store. Loading a file twice changes nothing."""
    import asyncio

    from penchant.cli.transfer import ingest_files
    from penchant.stores import StoreOptions, open_store

    if not files and not items:
        raise UserError("there is nothing to ingest: name a file of events, or one of items with --items")
    idle = expire_idle_days and expire_idle_days * 86400
    options = StoreOptions(namespace, PATIENCE_SECONDS, keep_events=keep_events, expire_idle_seconds=idle)
    asyncio.run(ingest_files(open_store(store, options), files or [], items or [], layout))


@app.command()
def dump(
    out: Annotated[
        Path,
        typer.Option(metavar="FILE", help="The events. Its suffix picks .parquet, .csv, .tsv or .jsonl."),
    ],
    items: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write the live catalogue, to a .jsonl file.")
    ] = None,
    store: StoreOption = None,
    namespace: NamespaceOption = "default",
) -> None:
    """Write a store's events to a file that ingest and train read."""
    from penchant.cli.transfer import dump_files
    from penchant.stores import StoreOptions, open_store

    dump_files(open_store(store, StoreOptions(namespace, PATIENCE_SECONDS)), out, items)
