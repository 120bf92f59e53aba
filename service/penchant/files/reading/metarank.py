"""Metarank's events: rankings, interactions, items and users in one file of JSON."""

import re

from penchant.files.database import Database, literal
from penchant.files.reading.files import File
from penchant.files.reading.layout import EVENTS, Kind, letters
from penchant.files.reading.sources import MAX_COLUMNS, Source, check_width, json_column

FIELDS = "STRUCT(name VARCHAR, value JSON)[]"
COLUMNS = f"""{{event: 'VARCHAR', id: 'JSON', timestamp: 'JSON', "user": 'JSON', session: 'JSON',
    ranking: 'JSON', type: 'JSON', item: 'JSON', fields: '{FIELDS}',
    items: 'STRUCT(id JSON, relevancy JSON, fields {FIELDS})[]'}}"""


def is_metarank(file: File) -> bool:
    """One --format serves every file of a command, and another may be a dump."""
    return any(re.search(r'"event"\s*:', line) for line in file.first_lines())


def metarank_source(db: Database, file: File, kind: Kind) -> Source:
    """Each of the records' `fields` is a further column."""
    records = f"read_json({file.arguments}, format = 'auto', records = true, columns = {COLUMNS})"
    if kind is EVENTS:
        relevancy = "if(listed.relevancy IS NULL, [], [{name: 'relevancy', value: listed.relevancy}])"
        rows = f"""(
            SELECT coalesce("user", session) AS "user", listed.id AS item, timestamp, NULL::JSON AS type,
                id AS ranking, to_json(0) AS label, to_json(place - 1) AS position,
                list_concat(listed.fields, {relevancy}, fields) AS fields
            FROM (SELECT *, unnest(items) AS listed, generate_subscripts(items, 1) AS place
                FROM {records} WHERE event = 'ranking')
            UNION ALL BY NAME
            SELECT coalesce("user", session) AS "user", item, timestamp, type, ranking, fields
            FROM {records} WHERE event = 'interaction')"""
        cells = {"user_id": '"user"', "item_id": "item", "timestamp": "timestamp", "behavior": "type"}
        cells |= {"label": "label", "position": "position", "request_id": "ranking"}
    else:
        [key] = kind.required
        what = key.removesuffix("_id")
        rows = f"(FROM {records} WHERE replace(event, 'metadata', 'item') = '{what}')"  # its older name
        cells = {key: f'"{what}"'}
    found = f"SELECT DISTINCT unnest(fields).name FROM {rows} ORDER BY 1 LIMIT {MAX_COLUMNS + 1}"
    names = [name for (name,) in db.execute(found).fetchall() if name]
    check_width(names)
    taken = set(map(letters, cells))
    for name in names:
        value = f"list_filter(fields, lambda field: field.name = {literal(name)})[1].value"
        cells[f"{name}_2" if letters(name) in taken else name] = value
    return Source(
        rows, [json_column(name, cell) for name, cell in cells.items()], has_events=True, has_attributes=True
    )
