"""From a log's columns to declared features."""

from collections.abc import Sequence
from typing import get_args

import numpy as np
from duckdb import DuckDBPyConnection

from penchant.errors import UserError
from penchant.features import SEPARATOR, Feature, FeatureKind, number, parts, spelling
from penchant.logs import column_name, quoted
from penchant_train.embedding import Column

KINDS = [kind for kind in get_args(FeatureKind) if kind != "linear"]
KNOTS = 17
FEW_NUMBERS = 32  # whole numbers this few, such as hours or sizes, each get a row of their own


def parse_features(flag: str, declared: Sequence[str], found: Sequence[str]) -> dict[str, str | None]:
    """`name` or `name:kind` -> each column's kind, None where the data decides."""
    kinds: dict[str, str | None] = {}
    for text in declared:
        name, colon, kind = text.rpartition(":")
        name, chosen = (column_name(name), kind) if colon and kind in KINDS else (column_name(text), None)
        if name not in found:
            raise UserError(
                f"{flag} {text}: there is no such column. Choose from: {', '.join(found) or '(no further columns)'}. "
                f"A kind may follow the name, as in price:numeric ({', '.join(KINDS)})"
            )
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


def fit_feature(name: str, kind: str | None, column: Column, trained: np.ndarray) -> Feature:
    """trained: the column's rows that training will see. Any other value is unseen."""
    counts = np.bincount(column.codes[trained], minlength=len(column.values))
    seen = [(text, count) for text, count in zip(column.values, counts, strict=True) if text and count]
    amounts = [(amount, count) for text, count in seen if (amount := number(text)) is not None]
    if kind is None:
        kind = _guess_kind(name, [text for text, _ in seen], [amount for amount, _ in amounts])
    if kind == "numeric":
        if not amounts:
            raise UserError(f"the column {name} holds no number, so it cannot be numeric")
        values, weights = zip(*amounts, strict=True)
        knots = np.quantile(values, np.linspace(0, 1, KNOTS), weights=weights, method="inverted_cdf")
        return Feature(name, "numeric", knots=tuple(np.unique(knots).tolist()))
    if kind == "multi":
        return Feature(name, "multi", tuple(sorted({part for text, _ in seen for part in parts(text)})))
    return Feature(name, "categorical", tuple(sorted({text for text, _ in seen})))


def _guess_kind(name: str, texts: Sequence[str], amounts: Sequence[float]) -> str:
    if any(SEPARATOR in text for text in texts):
        return "multi"
    is_code = name == "category" or name == "id" or name.endswith("_id")
    # A few stray words, such as "n/a", do not make a price categorical.
    if is_code or not amounts or len(amounts) < 0.9 * len(texts):
        return "categorical"
    return "numeric" if len(amounts) > FEW_NUMBERS or any(amount % 1 for amount in amounts) else "categorical"
