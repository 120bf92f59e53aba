"""The options that commands share: how to read the user's files, and what counts as feedback."""

import functools
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

import typer

from penchant.errors import UserError
from penchant.records.feedback import changes_to_rule
from penchant.records.names import behavior_name, column_name

if TYPE_CHECKING:
    from penchant.files import Layout


def _flag(name: str, metavar: str | None, help: str) -> Any:
    return typer.Option(name, metavar=metavar, help=help, rich_help_panel="Reading files")


def layout(
    format: Annotated[
        str | None,
        _flag(
            "--format", "NAME", "A well-known layout: movielens, amazon, taobao, recbole, mind or metarank."
        ),
    ] = None,
    column: Annotated[
        list[str] | None,
        _flag(
            "--column",
            "OURS=YOURS",
            "What your file calls one of our columns, such as user_id=CustomerID or "
            "item_id=properties.sku. order=NAME orders tied times, and clicked=NAME lists the clicks of a "
            "row that is a whole page. Repeat it for each.",
        ),
    ] = None,
    encoding: Annotated[
        str | None, _flag("--encoding", "NAME", "The files' encoding if not UTF-8, such as cp1252.")
    ] = None,
    date_order: Annotated[
        str | None, _flag("--date-order", "ORDER", "How to read a date like 01/02/03: dmy, mdy or ymd.")
    ] = None,
    decimal_mark: Annotated[
        str | None, _flag("--decimal-mark", "MARK", "How to read a number like 1,299: point or comma.")
    ] = None,
    item_column: Annotated[
        list[str] | None, _flag("--item-column", "OURS=YOURS", "As --column, for the items alone.")
    ] = None,
    user_column: Annotated[
        list[str] | None, _flag("--user-column", "OURS=YOURS", "As --column, for the users alone.")
    ] = None,
    ignore_column: Annotated[
        list[str] | None, _flag("--ignore-column", "NAME", "Leave this column out. Repeat it for more.")
    ] = None,
    no_header: Annotated[
        bool, _flag("--no-header", None, "The first row is data, and the columns are named 1, 2, 3.")
    ] = False,
    shown: Annotated[
        str | None,
        _flag("--shown", "BEHAVIOR", "Rows of this behaviour are impressions, and the others are events."),
    ] = None,
    blank_labels: Annotated[
        str | None,
        _flag("--blank-labels", "0|skip", "Whether a row with a blank label is a non-click, or is left out."),
    ] = None,
) -> "Layout":
    from penchant.files import Layout

    return Layout(
        format and format.lower(),
        _pairs("--column", column),
        encoding,
        date_order and date_order.lower(),
        _pairs("--item-column", item_column),
        _pairs("--user-column", user_column),
        tuple(ignore_column or ()),
        no_header,
        decimal_mark and decimal_mark.lower(),
        tuple(behavior_name(name.strip()) for name in shown.split(",")) if shown else (),
        blank_labels and blank_labels.lower(),
    )


def _pairs(flag: str, pairs: list[str] | None) -> dict[str, str]:
    names: dict[str, str] = {}
    for pair in pairs or ():
        ours, _, theirs = pair.partition("=")
        if not theirs.strip():
            raise UserError(f"{flag} takes OURS=YOURS, such as item_id=StockCode, not {pair!r}.")
        if names.setdefault(column_name(ours), theirs) != theirs:
            raise UserError(f"{flag} names {ours} twice. Keep one.")
    return names


def _setting(name: str, metavar: str, help: str, usual: str) -> Any:
    return typer.Option(
        f"--{name.replace('_', '-')}",
        metavar=metavar,
        envvar=f"PENCHANT_{name.upper()}",
        help=f"{help} [default: the store's or the dump's, at first {usual}]",
        rich_help_panel="Feedback",
    )


def feedback(
    clicks: Annotated[
        str | None, _setting("clicks", "A,B", "The behaviours that are clicks.", "none and click")
    ] = None,
    attribution_minutes: Annotated[
        float | None,
        _setting("attribution_minutes", "N", "How long after a showing a click belongs to it.", "30"),
    ] = None,
    goal_days: Annotated[
        float | None,
        _setting("goal_days", "N", "How long after a click another behaviour belongs to it.", "7"),
    ] = None,
) -> dict[str, Any]:
    return changes_to_rule(clicks, attribution_minutes, goal_days)


Command = Callable[..., None]


def _with_flags(gather: Callable[..., Any], command: Command) -> Command:
    """Give a command the flags of `gather`, in place of its parameter of that name."""
    flags = inspect.signature(gather).parameters
    own = [p for p in inspect.signature(command).parameters.values() if p.name != gather.__name__]
    parameters = [p.replace(kind=p.KEYWORD_ONLY) for p in (*own, *flags.values())]

    @functools.wraps(command)
    def with_flags(**values: Any) -> None:
        gathered = gather(**{name: values.pop(name) for name in flags})
        command(**{gather.__name__: gathered}, **values)

    with_flags.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    with_flags.__annotations__ = {p.name: p.annotation for p in parameters}
    return with_flags


reads_files = functools.partial(_with_flags, layout)
takes_feedback = functools.partial(_with_flags, feedback)
