"""`penchant results`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from penchant.cli.data import NamespaceOption, SinceOption, StoreOption, _open
from penchant.cli.options import takes_feedback

app = typer.Typer()


@app.command()
@takes_feedback
def results(
    feedback: dict[str, Any],
    since: SinceOption = None,
    split: Annotated[
        str, typer.Option(metavar="WEIGHTS", help="As in serve. [default: those stored with the impressions]")
    ] = "",
    json: Annotated[bool, typer.Option("--json", help="Print JSON in place of tables.")] = False,
    out: Annotated[Path | None, typer.Option(metavar="FOLDER", help="Also write an HTML report.")] = None,
    store: StoreOption = None,
    namespace: NamespaceOption = "default",
) -> None:
    """Show each model's live click rate, and which side of an A/B split is ahead."""
    import orjson

    from penchant.cli.dumping import reading
    from penchant.cli.progress import stderr
    from penchant.reports.results.readout import read_out
    from penchant.reports.results.report import report_of
    from penchant.serving.settings import Settings

    weights = Settings(Path(), split=split).split_weights()
    with reading(_open(store, namespace, feedback), since) as (log, _):
        readout = read_out(log, weights)
    report = report_of(readout)
    tables = "\n\n".join(filter(None, (section.text() for section in report.sections)))
    print(orjson.dumps(readout, option=orjson.OPT_INDENT_2).decode() if json else tables)
    if out:
        stderr.print(f"wrote {report.save(out)}")
