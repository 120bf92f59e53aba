"""Sorts a model's columns into item attributes, user attributes and request context."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from penchant import files
from penchant.bundles.features import Feature, number, parts, spelling
from penchant.catalogue.vocabulary import RESERVED, Vocabulary
from penchant.errors import UserError
from penchant_train.data.entities import Column, Entities
from penchant_train.importers.deepctr.columns import Columns, Field

Texts = dict[str, dict[str, str]]  # a file's values, by column and then by id


@dataclass
class EntityColumns:
    """The columns and the values of the items, or of the users."""

    key: Field | None  # the id's column
    fields: list[Field]  # in the order in which our vector joins them, `key` among them
    entities: Entities

    @cached_property
    def attributes(self) -> dict[str, Field]:
        """By the names that files and the live catalogue give them."""
        return {field.attribute: field for field in self.fields if field is not self.key}

    @property
    def features(self) -> tuple[Feature, ...]:
        return tuple(field.feature for field in self.attributes.values())


@dataclass
class ColumnRoles:
    items: EntityColumns
    users: EntityColumns
    context: list[Field]

    def report(self) -> str:
        groups = {"Item": self.items.fields, "User": self.users.fields, "Context": self.context}
        lines = [f"{what} columns: {_names(fields) or 'none'}." for what, fields in groups.items()]
        items, users = (len(entity.entities.vocabulary.ids) for entity in (self.items, self.users))
        return " ".join([*lines, f"{items:,} items, {users:,} users."])


def assign_roles(
    columns: Columns, item: str, user: str | None, items: Path | None, users: Path | None
) -> ColumnRoles:
    others = [field for field in columns.fields if field not in columns.query]
    item_key = _key("item", item, columns.query)
    user_key = (
        _key("user", user, [field for field in others if field.kind == "categorical"]) if user else None
    )
    others = [field for field in others if field is not user_key]
    item_ids, item_texts = _read("item", items, item, columns.fields)
    user_ids, user_texts = _read("user", users, user or "user_id", others)

    for field in columns.query:
        if field is not item_key and field.attribute not in item_texts:
            raise UserError(
                f"the model reads each item's {field.name}{f', which {items} lacks' if items else ''}. "
                f"Pass items= a file with the columns {_names(columns.query)}"
            )
    of_item, of_user = (
        [field for field in others if field.attribute in texts] for texts in (item_texts, user_texts)
    )
    if both := [field for field in of_item if field in of_user]:
        raise UserError(f"{_names(both)} is a column of both {items} and {users}. Remove it from one")

    _check_values(item_key, item_ids, items)
    # A table often has spare rows, such as one for padding, and no ranking should offer those.
    known_items = list(item_key.rows) if item_key.encoded or not items else []
    if user_key:
        _check_values(user_key, user_ids, users)
    known_users = list(user_key.rows) if user_key else []
    return ColumnRoles(
        _entity_columns(item_key, columns.query + of_item, known_items + item_ids, item_texts, items),
        _entity_columns(
            user_key, [user_key, *of_user] if user_key else of_user, known_users + user_ids, user_texts, users
        ),
        [field for field in others if field not in of_item + of_user],
    )


def _key(what: str, name: str, choices: Sequence[Field]) -> Field:
    for field in choices:
        if field.name == name:
            return field
    raise UserError(
        f"{what}={name!r} must name the {what} id's column. Choose from: {_names(choices) or '(none)'}"
    )


def _read(what: str, path: Path | None, key: str, fields: Sequence[Field]) -> tuple[list[str], Texts]:
    """The file's ids, its titles, and its columns that are among `fields`."""
    if path is None:
        return [], {}
    read = files.read_items if what == "item" else files.read_users
    wanted = {field.attribute for field in fields} | ({"title"} if what == "item" else set())
    with files.connect() as db:
        table = read(db, path, files.Layout(columns={f"{what}_id": key}), features=())
        names = [name for name in table.extras if name in wanted]
        selected = ", ".join([f"{what}_id", *map(files.quoted, names)])
        rows = db.execute(f"SELECT {selected} FROM {table.name} ORDER BY rowid").fetchall()
    if not rows:
        raise UserError(f"{path} lists no {what}. Give a file with one row for each")
    texts = {name: {row[0]: spelling(row[at]) for row in rows} for at, name in enumerate(names, 1)}
    return [row[0] for row in rows], texts


def _entity_columns(
    key: Field | None, fields: list[Field], ids: list[str], texts: Texts, path: Path | None
) -> EntityColumns:
    ids = list(dict.fromkeys(filter(None, ids)))
    attributes = {
        name: Column.of([""] * RESERVED + [values.get(id_, "") for id_ in ids])
        for name, values in texts.items()
    }
    entity = EntityColumns(key, fields, Entities(Vocabulary(ids), attributes))
    for name, field in entity.attributes.items():
        values = attributes[name].values
        if field.kind == "multi":
            values = [part for text in values for part in parts(text)]
        _check_values(field, values, path, known=set(field.feature.values))
    return entity


def _check_values(
    field: Field, values: Iterable[str], path: Path | None, known: set[str] | None = None
) -> None:
    """Accepts values that are newer than the model, but not a file that is encoded differently."""
    values = list(filter(None, values))
    if field.kind == "linear":
        if words := [text for text in values if number(text) is None]:
            raise UserError(f"{path}: {field.name} is a dense column, and {words[0][:40]!r} is no number")
        return
    unknown = [text for text in values if text not in (known or field.rows)]
    if unknown and not field.encoded:
        raise UserError(
            f"{path}: the {field.name} {unknown[0][:40]!r} is none of the model's row numbers, "
            f"{min(field.rows.values())} to {max(field.rows.values())}. If the column was label-encoded, "
            f"pass vocabularies={{{field.name!r}: {{value: row, ...}}}}"
        )
    if unknown and len(unknown) == len(values):
        raise UserError(
            f"{path}: no {field.name} is in vocabularies[{field.name!r}]. The file has {unknown[0][:40]!r}, "
            f"and the vocabulary {next(iter(field.rows))[:40]!r}. Give the file the values before encoding"
        )


def _names(fields: Sequence[Field]) -> str:
    return ", ".join(field.name for field in fields)
