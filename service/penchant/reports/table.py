"""A table of a report, and how its values are shown."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

Cell = str | int | float | bool | None
Row = dict[str, Any]  # of cells. mypy loses a narrower type when dictionaries are merged


@dataclass
class Table:
    """Each row maps column names to values. Floats are shown to `digits` significant figures.

    The first `names` columns say what a row is about. They stay in view when the table scrolls sideways.
    """

    title: str
    rows: Sequence[Mapping[str, Cell]]
    note: str = ""
    digits: int = 3
    names: int = 1

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(name for row in self.rows for name in row))

    def holds_text(self, column: str) -> bool:
        return any(isinstance(row.get(column), str) for row in self.rows)

    def cells(self) -> list[list[str]]:
        return [[shown(row.get(column), self.digits) for column in self.columns] for row in self.rows]

    def text(self) -> str:
        lines = [self.columns, *self.cells()]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        lines.insert(1, ["-" * width for width in widths])
        align = [str.ljust if self.holds_text(column) else str.rjust for column in self.columns]
        body = [
            "  ".join(pad(cell, width) for pad, cell, width in zip(align, line, widths, strict=True)).rstrip()
            for line in lines
        ]
        return "\n".join(filter(None, [self.title, *body, self.note]))


def shown(value: Cell, digits: int = 3) -> str:
    if value is None:
        return "-"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, str):
        return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in value)
    if isinstance(value, int) or value == 0 or not math.isfinite(value):
        return f"{value:,.0f}"
    return f"{value:,.{max(0, digits - 1 - math.floor(math.log10(abs(value))))}f}"
