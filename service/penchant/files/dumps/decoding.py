"""Tell a dump's own columns from its context and features, for dumps of any version, read together."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import orjson

from penchant.errors import UserError
from penchant.files.database import Database, has_row, json_pointer, one_row, quoted
from penchant.files.dumps import columns as dumps
from penchant.files.reading.tables import LoadedTable
from penchant.records.feedback import MINUTE, FeedbackRule


@dataclass(frozen=True)
class Dump:
    """What the dumps among a log's files hold. Each mapping gives SQL over the log's table, by name."""

    own: Mapping[str, str] = field(default_factory=dict)
    context: Mapping[str, str] = field(default_factory=dict)
    features: Mapping[str, str] = field(default_factory=dict)
    rule: FeedbackRule = field(default_factory=FeedbackRule)
    deletions: Sequence[str] = ()

    def column(self, name: str, type_: str = "VARCHAR") -> str:
        return f"try_cast({self.own.get(name, 'NULL')} AS {type_})"


def decode(db: Database, table: LoadedTable, wanted: Collection[str]) -> Dump:
    """wanted: names to look for among those that have no column."""
    deletions = []
    if dumps.DELETIONS in table.extras:
        found = f"SELECT DISTINCT unnest(regexp_extract_all({dumps.DELETIONS}, '{dumps.DELETION}'))"
        deletions = [text for (text,) in db.execute(f"{found} FROM {table.name}").fetchall()]
    if dumps.KIND not in table.extras:
        return Dump(deletions=deletions)

    form = dumps.FORM if dumps.FORM in table.extras else "NULL"
    rules: list[FeedbackRule] = []
    features: dict[str, str] = {}
    for (text,) in db.execute(f"""SELECT {form} FROM {table.name} WHERE {form} IS NOT NULL
            GROUP BY 1 ORDER BY max(timestamp), 1""").fetchall():
        rule, columns = _read_form(text)
        rules.append(rule)
        features |= {name: column for name, column in columns.items() if column in table.extras}
    own: dict[str, str] = {}
    context: dict[str, str] = {}
    for name in table.extras:
        cell = quoted(name)
        if name in dumps.NEWER_COLUMNS:
            own[name], cell = f"if({form} IS NULL, NULL, {cell})", f"if({form} IS NULL, {cell}, NULL)"
            if not has_row(db, table.name, f"{cell} IS NOT NULL AND {dumps.KIND} IS NOT NULL"):
                continue
        elif name in dumps.OWN_COLUMNS:
            own[name] = cell
            continue
        if name not in features.values():
            _add(context, dumps.context_name(name), cell)
    features = {name: quoted(column) for name, column in features.items()}
    for more, cells in ((dumps.MORE_CONTEXT, context), (dumps.MORE_FEATURES, features)):
        for name in sorted(wanted) if more in own else ():
            cell = f"(try_cast({more} AS JSON) ->> {json_pointer(name)})"
            if has_row(db, table.name, f"{cell} IS NOT NULL"):
                _add(cells, name, cell)
    rule = rules[-1] if rules else _first_rule(db, table.name, own.get(dumps.DELAY, "NULL"))
    return Dump(own, context, features, rule, deletions)


def _add(cells: dict[str, str], name: str, cell: str) -> None:
    """Two dumps may hold one name in different places."""
    cells[name] = f"coalesce({cells[name]}, {cell})" if name in cells else cell


def _read_form(text: str) -> tuple[FeedbackRule, dict[str, str]]:
    try:
        form: dict[str, Any] = orjson.loads(text)
        if form["version"] <= dumps.VERSION:
            return FeedbackRule(**form.get("feedback", {})), dict(form.get("features", {}))
    except (ValueError, TypeError, KeyError):
        raise UserError(
            f"the column {dumps.FORM} is not as `penchant dump` wrote it: {text[:60]!r}"
        ) from None
    raise UserError(f"this dump is of version {form['version']}, from a newer Penchant. Upgrade to read it")


def _first_rule(db: Database, table: str, delay: str) -> FeedbackRule:
    """The first version did not record its window, which was at least its longest delay."""
    [longest] = one_row(db, f"SELECT coalesce(max(try_cast({delay} AS UINTEGER)), 0) FROM {table}")
    return FeedbackRule(
        attribution_minutes=max(FeedbackRule.attribution_minutes, math.ceil(longest / MINUTE))
    )
