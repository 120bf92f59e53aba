"""From a log's columns to vocabularies, attributes and declared features."""

from collections.abc import Callable, Iterable, Sequence
from typing import get_args

import numpy as np
from duckdb import DuckDBPyConnection

from penchant.bundles.features import (
    MOST_DIMENSIONS,
    SEPARATOR,
    Feature,
    FeatureKind,
    number,
    parts,
    spelling,
    vector,
)
from penchant.catalogue.vocabulary import RESERVED, Vocabulary
from penchant.errors import UserError
from penchant.files import LoadedTable, column_name, quoted
from penchant.records.names import is_code, is_identifier
from penchant_train.data.entities import Column, Entities

KINDS = [kind for kind in get_args(FeatureKind) if kind != "linear"]
KNOTS = 17
FEW_NUMBERS = 32  # up to this many whole numbers, such as hours, are categorical


def parse_features(flag: str, declared: Sequence[str], found: Sequence[str]) -> dict[str, str | None]:
    """`name` or `name:kind` -> each column's kind, None where the data decides."""
    kinds: dict[str, str | None] = {}
    for text in declared:
        name, colon, kind = text.rpartition(":")
        name, chosen = (column_name(name), kind) if colon and kind in KINDS else (column_name(text), None)
        if name not in found:
            raise UserError(
                f"{flag} {text}: there is no such column. "
                f"The further columns are: {', '.join(dict.fromkeys(found)) or 'none'}. "
                f"A kind may follow the name, as in price:numeric ({', '.join(KINDS)})"
            )
        if chosen == "vector" and flag != "--item-feature":
            raise UserError(f"{flag} {text}: only an --item-feature can be a vector")
        kinds[name] = chosen
    return kinds


def code_values(db: DuckDBPyConnection, table: str, column: str, into: str) -> list[str]:
    """Number a column's distinct values in the table `into` (value, code). Code 0 is the blank."""
    db.execute(f"""
        CREATE OR REPLACE TABLE {into} AS SELECT value, (row_number() OVER (ORDER BY value))::INTEGER AS code
        FROM (SELECT DISTINCT {quoted(column)} AS value FROM {table}) WHERE value IS NOT NULL""")
    return [
        "",
        *(spelling(value) for (value,) in db.execute(f"SELECT value FROM {into} ORDER BY code").fetchall()),
    ]


def read_entities(
    db: DuckDBPyConnection,
    what: str,
    table: LoadedTable | None,
    columns: Iterable[str],
    say: Callable[[str], None],
) -> Entities:
    """The items or users of the view `kept` and of their own file.

    Leaves the table `{what}_rows`, with each id's `row`.
    """
    key = f"{what}_id"
    listed = f"UNION ALL SELECT {key}, NULL FROM {table.name}" if table else ""
    db.execute(f"""
        CREATE TABLE {what}_rows AS SELECT {key},
            count(timestamp) > 0 AS in_log, count(timestamp) < count(*) AS in_file,
            (row_number() OVER (ORDER BY min(timestamp) NULLS LAST, {key}) + {RESERVED - 1})::INTEGER AS row
        FROM (SELECT {key}, timestamp FROM kept {listed}) GROUP BY {key}""")
    ids = list(db.execute(f"SELECT {key} FROM {what}_rows ORDER BY row").fetchnumpy()[key])
    if table:
        [(both, all_)] = db.execute(
            f"SELECT count_if(in_file), count(*) FROM {what}_rows WHERE in_log"
        ).fetchall()
        if table.rows and not both:
            raise UserError(
                f"--{what}s lists no {what} of the log, which has ids like {ids[0]!r}: "
                f"the file has ids like {ids[-1]!r}"
            )
        say(f"--{what}s: {table.summary()}. It lists {both:,} of the log's {all_:,} {what}s.")
    attributes = {}
    for name in columns:
        column = quoted(name)
        # From the first event, because a later one's value could give away what happened in between.
        first = f"""(SELECT {key}, arg_min_null({column}, (timestamp, coalesce({column}, ''))) AS {column}
            FROM kept GROUP BY {key})"""
        source = table.name if table and name in table.extras else first
        values = code_values(db, source, name, "codes")
        codes = db.execute(f"""
            SELECT coalesce(codes.code, 0) AS code
            FROM {what}_rows AS rows LEFT JOIN {source} AS source USING ({key})
            LEFT JOIN codes ON codes.value = source.{column} ORDER BY rows.row""").fetchnumpy()["code"]
        attributes[name] = Column(values, np.r_[np.zeros(RESERVED, np.int32), codes])
    return Entities(Vocabulary(ids), attributes)


def fit_feature(
    name: str, kind: str | None, column: Column, trained: np.ndarray, folds: bool = True
) -> Feature:
    """trained: the column's rows that training will see. Any other value is unseen."""
    counts = np.bincount(column.codes[trained], minlength=len(column.values))
    seen = [(text, count) for text, count in zip(column.values, counts, strict=True) if text and count]
    if kind == "vector":
        return _fit_vector(name, column.values, [text for text, _ in seen])
    amounts = [(amount, count) for text, count in seen if (amount := number(text)) is not None]
    if kind is None:
        kind = _guess_kind(name, [text for text, _ in seen], [amount for amount, _ in amounts])
    if kind == "numeric":
        if not amounts:
            raise UserError(f"the column {name} holds no number, so it cannot be numeric")
        if 2 * sum(count for _, count in amounts) <= sum(count for _, count in seen):
            word = next(text for text, _ in seen if number(text) is None)
            raise UserError(f"the column {name} cannot be numeric: it is mostly text, such as {word[:60]!r}")
        values, weights = zip(*amounts, strict=True)
        knots = np.quantile(values, np.linspace(0, 1, KNOTS), weights=weights, method="inverted_cdf")
        return Feature(name, "numeric", knots=tuple(np.unique(knots).tolist()))
    texts = {part for text, _ in seen for part in (parts(text) if kind == "multi" else [text])}
    blank = Feature(
        name, "multi" if kind == "multi" else "categorical", folds=folds and not is_identifier(name)
    )
    return blank.with_values(sorted(texts))


def _fit_vector(name: str, texts: Sequence[str], seen: Sequence[str]) -> Feature:
    if not seen:
        raise UserError(
            f"the column {name} is blank in every row that training reads, so it cannot be a vector"
        )
    vectors = {}
    for text in filter(None, texts):
        numbers = vector(text)
        if numbers is None or len(numbers) > MOST_DIMENSIONS:
            raise UserError(
                f"the column {name} cannot be a vector: {text[:60]!r} is not 1 to {MOST_DIMENSIONS:,} numbers"
            )
        vectors[text] = numbers.astype(np.float32)
    if len(lengths := set(map(len, vectors.values()))) > 1:
        raise UserError(
            f"the column {name} has vectors of {min(lengths)} and of {max(lengths)} numbers. Make them alike"
        )
    trained = np.array([vectors[text] for text in seen])
    centre, spread = trained.mean(0, dtype=float), np.sqrt(trained.var(0, dtype=float).sum())
    return Feature(name, "vector", centre=tuple(centre.tolist()), spread=float(spread) or 1.0)


def _guess_kind(name: str, texts: Sequence[str], amounts: Sequence[float]) -> str:
    if any(SEPARATOR in text for text in texts):
        return "multi"
    # A few stray words, such as "n/a", do not make a price categorical.
    if is_code(name) or not amounts or len(amounts) < 0.9 * len(texts):
        return "categorical"
    return "numeric" if len(amounts) > FEW_NUMBERS or any(amount % 1 for amount in amounts) else "categorical"
