"""The commands that work on a store: `ingest`, `dump` and `recount`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from penchant.cli.options import reads_files, takes_feedback
from penchant.errors import UserError

if TYPE_CHECKING:
    from penchant.files import Layout
    from penchant.stores import Store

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
SinceOption = Annotated[
    str | None, typer.Option(metavar="TIME", help="Only from this time on, such as 2026-03-01T10:00Z.")
]


@app.command()
@takes_feedback
@reads_files
def ingest(
    layout: "Layout",
    feedback: dict[str, Any],
    files: Annotated[
        list[Path] | None,
        typer.Argument(metavar="FILE...", help="Events: files, folders or globs, in CSV, JSON or Parquet."),
    ] = None,
    items: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="Items to merge into the live catalogue.")
    ] = None,
    impressions: Annotated[bool, typer.Option(help="Store rows with a label as impressions too.")] = True,
    context: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A column to keep with them. Repeat it for more.")
    ] = None,
    candidate_feature: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="A column to keep with each item shown, such as a bid."),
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
    keep_impressions_days: Annotated[
        float | None,
        typer.Option(metavar="DAYS", envvar="PENCHANT_KEEP_IMPRESSIONS_DAYS", help="Drop older impressions."),
    ] = None,
) -> None:
    """Load events, impressions or items into a store. Loading a file twice changes nothing."""
    import asyncio
    import gc

    from penchant.cli.ingesting import ingest_files
    from penchant.stores import StoreOptions, open_store

    if not files and not items:
        raise UserError("there is nothing to ingest: name a file of events, or one of items with --items")
    idle = expire_idle_days and expire_idle_days * 86400
    options = StoreOptions(
        namespace,
        PATIENCE_SECONDS,
        keep_events=keep_events,
        expire_idle_seconds=idle,
        keep_impressions_days=keep_impressions_days,
        feedback=feedback,
    )
    columns = (
        [name for text in flags or () for name in text.split(",")] for flags in (context, candidate_feature)
    )
    gc.set_threshold(200_000)  # millions of rows pass, and none is in a cycle
    opened = open_store(store, options)
    asyncio.run(ingest_files(opened, files or [], items or [], layout, *columns, impressions=impressions))


@app.command()
@takes_feedback
def recount(
    feedback: dict[str, Any],
    store: StoreOption = None,
    namespace: NamespaceOption = "default",
) -> None:
    """Rebuild the items' counters from a store's events and impressions. Servers follow by themselves."""
    import asyncio

    from penchant.cli.progress import counted, place_of, stderr
    from penchant.counting.pipeline import Counting

    async def run() -> None:
        async with _open(store, namespace, feedback) as opened:
            with stderr.status("counting"):
                await opened.set_feedback(await opened.feedback())
                items = await Counting(opened).recount()
            print(f"counted {counted(items, 'item')} in {place_of(opened)}")

    asyncio.run(run())


@app.command()
@takes_feedback
def dump(
    feedback: dict[str, Any],
    out: Annotated[
        Path,
        typer.Option(metavar="FILE", help="The log. Its suffix picks .parquet, .csv, .tsv or .jsonl."),
    ],
    items: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write the live catalogue, to a .jsonl file.")
    ] = None,
    since: SinceOption = None,
    store: StoreOption = None,
    namespace: NamespaceOption = "default",
) -> None:
    """Write a store's events, and its impressions with their clicks, to a file that train and ingest read."""
    from penchant.cli.dumping import dump_files

    dump_files(_open(store, namespace, feedback), out, items, since)


def _open(url: str | None, namespace: str, feedback: dict[str, Any]) -> "Store":
    from penchant.stores import StoreOptions, open_store

    return open_store(url, StoreOptions(namespace, PATIENCE_SECONDS, feedback=feedback))
