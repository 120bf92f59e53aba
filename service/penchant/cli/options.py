"""The options of every command that reads the user's files."""

import functools
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

import typer

from penchant.errors import UserError
from penchant.records.names import column_name

if TYPE_CHECKING:
    from penchant.files import Layout


def _flag(name: str, metavar: str | None, help: str) -> Any:
    return typer.Option(name, metavar=metavar, help=help, rich_help_panel="Reading files")


def layout(
    format: Annotated[
        str | None, _flag("--format", "NAME", "A well-known layout: movielens, amazon, taobao or recbole.")
    ] = None,
    column: Annotated[
        list[str] | None,
        _flag(
            "--column",
            "OURS=YOURS",
            "What your file calls one of our columns, such as user_id=CustomerID or "
            "item_id=properties.sku. order=NAME orders tied times. Repeat it for each.",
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


def reads_files(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the flags above in place of its parameter `layout`."""
    flags = inspect.signature(layout).parameters
    own = [p for p in inspect.signature(command).parameters.values() if p.name != "layout"]
    parameters = [p.replace(kind=p.KEYWORD_ONLY) for p in (*own, *flags.values())]

    @functools.wraps(command)
    def with_flags(**values: Any) -> None:
        command(layout=layout(**{name: values.pop(name) for name in flags}), **values)

    with_flags.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    with_flags.__annotations__ = {p.name: p.annotation for p in parameters}
    return with_flags
