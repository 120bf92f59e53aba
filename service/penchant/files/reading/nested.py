"""Values inside values: follow a path into objects and lists, and give each item of a list its own row."""

import re
from collections.abc import Mapping
from dataclasses import replace

from penchant.files.database import json_pointer, quoted
from penchant.files.reading.layout import Layout, letters
from penchant.files.reading.messages import refusal
from penchant.files.reading.sources import Source, SourceColumn, json_column

LISTS_NOTE = "each item of a list counts as a row"


def _steps(path: str) -> list[str]:
    """`items[0].id` and `items.0.id` are the same, and so are `items[*].id` and `items.id`."""
    return [step for step in re.split(r"[.\[\]]", path) if step not in ("", "*")] or [path]


def follow_paths(source: Source, layout: Layout) -> Source:
    """Add a column for each path in the flags, in place of the column that it starts from."""
    by_name = {letters(column.name): column for column in source.columns}
    reached, roots = [], []
    for path in dict.fromkeys(layout.columns.values()):
        first, *steps = _steps(path)
        if letters(path) not in by_name and (root := by_name.get(letters(first))):
            reached.append(replace(json_column(path, _follow(root.json, steps)), root=root.name))
            roots.append(root)
    wanted = set(map(letters, layout.columns.values()))
    kept = [column for column in source.columns if column not in roots or letters(column.name) in wanted]
    return replace(source, columns=kept + reached)


def _follow(json: str, steps: list[str]) -> str:
    """SQL for what the path reaches: one value, or a list if it passed through one."""
    values = f"[{json}]"
    for step in steps:
        pointer = json_pointer(step)
        within = values if step.isdigit() else _opened(values)
        values = f"list_transform({within}, lambda value: nullif(json_extract(value, {pointer}), 'null'))"
    one_or_all = "if(len(found) = 1, found[1], to_json(found))"
    return f"list_transform([{_opened(values)}], lambda found: {one_or_all})[1]"


def _opened(values: str) -> str:
    """SQL for a list of JSON values, with each list among them replaced by its elements.

    An empty list leaves a NULL, so that two paths through one list stay in step.
    """
    elements = """CASE WHEN NOT prefix(value, '[') OR value IS NULL THEN [value]
        WHEN json_array_length(value) > 0 THEN json_extract(value, '$[*]') ELSE [NULL::JSON] END"""
    return f"flatten(list_transform({values}, lambda value: {elements}))"


def row_per_item(
    source: Source, columns: Mapping[str, SourceColumn], layout: Layout
) -> tuple[Source, dict[str, SourceColumn]]:
    """A list of times, behaviours or labels goes along with the items, as does a path into their list."""
    root = columns["item_id"].root
    along = ("item_id", "timestamp", "behavior", "label", "order", "position", "value", *layout.per_item)
    lists = {
        name: quoted(f"{name} list")
        for name, column in columns.items()
        if (name in along and column.nested != "false") or (root and column.root == root)
    }
    opened = ", ".join(f"{_opened(f'[{columns[name].json}]')} AS {values}" for name, values in lists.items())
    count = f"len({lists['item_id']})"
    uneven = "does not have one entry for each item of its row."
    elements = ", ".join(
        f"""unnest(CASE WHEN len({values}) = {count} THEN {values}
            WHEN len({values}) = 1 THEN list_resize({values}, {count}, {values}[1])
            ELSE {refusal(name, f"to_json({values})", uneven)} END) AS "{name} element\""""
        for name, values in lists.items()
    )
    rows = f"(SELECT *, {elements} FROM (SELECT *, {opened} FROM {source.rows}))"
    spread = dict(columns)
    for name in lists:
        element = json_column(name, f"""nullif("{name} element", 'null')""")
        spread[name] = replace(element, rounded=f"({element.rounded}) OR ({columns[name].rounded})")
    return replace(source, rows=rows, notes=[*source.notes, LISTS_NOTE]), spread
