"""Turn a column of numbers as people write them into plain ones, with one decimal mark for the column."""

import re
from collections.abc import Mapping, Sequence

import orjson

from penchant.errors import UserError
from penchant.files.database import Database, among, literal, one_row, quoted
from penchant.records.amounts import DASHES, PLAIN, WRITTEN, Amount, read_amount


def settle_numbers(db: Database, table: str, names: Sequence[str], decimal_mark: str | None) -> list[str]:
    """Returns the columns that are mostly numbers. In those, a dash is a blank and other text stays."""
    numeric = []
    for name in names:
        cell = quoted(name)
        filled, dashes, plain, written = one_row(
            db,
            f"""SELECT count(cell), count_if({among("cell", DASHES)}), count_if(plain),
                count_if(if(plain, false, regexp_full_match(cell, {literal(WRITTEN)})))
            FROM (SELECT {cell} AS cell, TRY_CAST(cell AS DOUBLE) IS NOT NULL AS plain FROM {table})""",
        )
        if not filled or 2 * (plain + written) <= filled - dashes:
            continue
        if plain == filled and decimal_mark != "comma":
            numeric.append(name)
            continue
        counts = dict(
            db.execute(f"SELECT {cell}, count(*) FROM {table} WHERE {cell} != '' GROUP BY 1").fetchall()
        )
        amounts = {text: amount for text in sorted(counts) if (amount := read_amount(text)).readings}
        if 2 * sum(map(counts.__getitem__, amounts)) > filled - dashes:
            mark = decimal_mark or _decimal_mark(name, amounts)
            _check_currency(name, amounts)
            numbers = {text: amount.readings.get(mark, text) for text, amount in amounts.items()}
            _replace(db, table, cell, numbers | dict.fromkeys(DASHES, ""))
            numeric.append(name)
    return numeric


def _decimal_mark(name: str, amounts: Mapping[str, Amount]) -> str:
    if all(map(PLAIN.fullmatch, amounts)):
        return "point"
    shown = {
        next(iter(amount.readings)): text for text, amount in amounts.items() if len(amount.readings) == 1
    }
    if len(shown) > 1:
        raise UserError(
            f"the column {name} has a decimal point in {shown['point']!r} and a decimal comma in "
            f"{shown['comma']!r}. Write its numbers in one way, or pass --ignore-column {name}."
        )
    unclear = [text for text, amount in amounts.items() if len(set(amount.readings.values())) > 1]
    if "comma" in shown and any(re.search(r"\.\d{3}[.,]", text) for text in amounts):
        return "comma"
    if shown:  # 12,50 alone does not show that the plain number 9.992 beside it means 9992
        unclear = [text for text in unclear if "comma" in shown and PLAIN.fullmatch(text)]
    if unclear:
        raise UserError(
            f"{unclear[0]!r} in the column {name} is ambiguous: it could be "
            f"{' or '.join(amounts[unclear[0]].readings.values())}. "
            f"Pass --decimal-mark point or --decimal-mark comma, or --ignore-column {name}."
        )
    return next(iter(shown), "point")


def _check_currency(name: str, amounts: Mapping[str, Amount]) -> None:
    examples = list({amount.currency: text for text, amount in amounts.items() if amount.currency}.values())
    if len(examples) > 1:
        raise UserError(
            f"the column {name} mixes currencies, as in {examples[0]!r} and {examples[1]!r}. "
            f"Convert them to one, or pass --ignore-column {name}."
        )


def _replace(db: Database, table: str, cell: str, numbers: Mapping[str, str]) -> None:
    # DuckDB parses JSON far faster than it binds Python values.
    db.execute(
        f"""CREATE OR REPLACE TABLE {table} AS
        SELECT "the file".* REPLACE (nullif(coalesce(numbers.pair[2], "the file".{cell}), '') AS {cell})
        FROM {table} "the file" LEFT JOIN (SELECT unnest(from_json(?, '[["VARCHAR"]]')) AS pair) numbers
            ON numbers.pair[1] = "the file".{cell} ORDER BY "the file".rowid""",
        [orjson.dumps(list(numbers.items())).decode()],
    )


def gaps(db: Database, table: str, name: str) -> list[str]:
    """What a numeric column lacks, in words."""
    cell = quoted(name)
    unreadable = f"{cell} IS NOT NULL AND NOT coalesce(isfinite(TRY_CAST({cell} AS DOUBLE)), false)"
    missing, others, example = one_row(
        db,
        f"""SELECT count(*) - count({cell}), count_if({unreadable}), min({cell}) FILTER ({unreadable})
        FROM {table}""",
    )
    notes = [f"{name} is missing in {missing:,}"] if missing else []
    if others:
        notes.append(f"{name} cannot be read as a number in {others:,}, such as {example[:60]!r}")
    return notes
