"""The options of every command that reads the user's files."""

from typing import TYPE_CHECKING, Annotated

import typer

from penchant.errors import UserError

if TYPE_CHECKING:
    from penchant.datafiles import Layout

FormatOption = Annotated[
    str | None,
    typer.Option(
        "--format", metavar="NAME", help="A well-known layout: movielens, amazon, taobao or recbole."
    ),
]
ColumnOption = Annotated[
    list[str] | None,
    typer.Option(
        "--column",
        metavar="OURS=YOURS",
        help="What your file calls one of our columns, such as user_id=CustomerID. Repeat it for each.",
    ),
]
EncodingOption = Annotated[
    str | None,
    typer.Option("--encoding", metavar="NAME", help="The files' encoding if not UTF-8, such as cp1252."),
]
DateOrderOption = Annotated[
    str | None,
    typer.Option("--date-order", metavar="ORDER", help="How to read a date like 01/02/03: dmy, mdy or ymd."),
]


def layout(
    format: str | None, columns: list[str] | None, encoding: str | None, date_order: str | None
) -> "Layout":
    from penchant.datafiles import Layout, column_name

    names: dict[str, str] = {}
    for pair in columns or ():
        ours, _, theirs = pair.partition("=")
        if not theirs.strip():
            raise UserError(f"--column takes OURS=YOURS, such as user_id=CustomerID, not {pair!r}.")
        if names.setdefault(column_name(ours), theirs) != theirs:
            raise UserError(f"--column names {ours} twice. Keep one.")
    return Layout(format and format.lower(), names, encoding, date_order and date_order.lower())
