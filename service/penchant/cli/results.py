"""`penchant results`."""

import shlex
from pathlib import Path
from typing import Annotated, Any

import typer

from penchant.cli.data import NamespaceOption, SinceOption, StoreOption, _open
from penchant.cli.options import takes_feedback
from penchant.records.feedback import CLICK

app = typer.Typer()


@app.command()
@takes_feedback
def results(
    context: typer.Context,
    feedback: dict[str, Any],
    target: Annotated[
        str, typer.Option(metavar="BEHAVIOR", help="What is judged. `value` is the value for each user.")
    ] = CLICK,
    since: SinceOption = None,
    split: Annotated[
        str, typer.Option(metavar="WEIGHTS", help="As in serve, for pages that were stored without a test.")
    ] = "",
    json: Annotated[bool, typer.Option("--json", help="Print JSON in place of tables.")] = False,
    out: Annotated[Path | None, typer.Option(metavar="FOLDER", help="Also write an HTML report.")] = None,
    store: StoreOption = None,
    namespace: NamespaceOption = "default",
) -> None:
    """Show which arm of each A/B test is ahead, and each model's real and predicted rates."""
    import tempfile

    import orjson

    from penchant.cli.dumping import reading
    from penchant.cli.progress import stderr
    from penchant.files.database import connect
    from penchant.files.dumps.store_log import load_store_log
    from penchant.reports.results.readout import Question, read_out
    from penchant.reports.results.report import report_of, text_of
    from penchant.serving.settings import Settings
    from penchant.serving.traffic_split import name_of_test, shares_of

    shares = shares_of(Settings(Path(), split=split).split_weights())
    opened, warnings = _open(store, namespace, feedback), list[str]()
    with connect() as db, tempfile.TemporaryDirectory(prefix="penchant-") as scratch:
        with reading(opened, since) as (log, _):
            rule = load_store_log(db, log, Path(scratch), warnings.append)
        readout, by_model, by_arm = read_out(
            db, rule, log.now, Question(target, name_of_test(shares), shares)
        )
    readout.warnings += warnings
    # The store's description leaves out the password that its URL may hold.
    report = report_of(readout, by_model, by_arm, _command_line(context, store=store and opened.description))
    print(orjson.dumps(readout, option=orjson.OPT_INDENT_2).decode() if json else text_of(report))
    if out:
        stderr.print(f"wrote {report.save(out)}")


def _command_line(context: typer.Context, **replaced: Any) -> str:
    words = ["penchant", "results"]
    for option in context.command.params:
        value = (context.params | replaced)[str(option.name)]
        if value != option.default:
            words += [option.opts[0]] if value is True else [option.opts[0], str(value)]
    return shlex.join(words)
