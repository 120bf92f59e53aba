"""The options of every command that reads the user's files."""

import functools
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

import typer

from penchant.errors import UserError

if TYPE_CHECKING:
    from penchant.datafiles import Layout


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
            "What your file calls one of our columns, such as user_id=CustomerID. Repeat it for each.",
        ),
    ] = None,
    encoding: Annotated[
        str | None, _flag("--encoding", "NAME", "The files' encoding if not UTF-8, such as cp1252.")
    ] = None,
    date_order: Annotated[
        str | None, _flag("--date-order", "ORDER", "How to read a date like 01/02/03: dmy, mdy or ymd.")
    ] = None,
) -> "Layout":
    from penchant.datafiles import Layout, column_name

    names: dict[str, str] = {}
    for pair in column or ():
        ours, _, theirs = pair.partition("=")
        if not theirs.strip():
            raise UserError(f"--column takes OURS=YOURS, such as user_id=CustomerID, not {pair!r}.")
        if names.setdefault(column_name(ours), theirs) != theirs:
            raise UserError(f"--column names {ours} twice. Keep one.")
    return Layout(format and format.lower(), names, encoding, date_order and date_order.lower())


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
