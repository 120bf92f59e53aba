"""A row that is a whole page: give each of its items a row, with its place and its label."""

from collections.abc import Mapping
from dataclasses import replace

from penchant.files.database import among, literal, quoted
from penchant.files.reading.layout import Layout
from penchant.files.reading.messages import refusal
from penchant.files.reading.rows import MISSING
from penchant.files.reading.sources import Source, SourceColumn

NO_HISTORY = "the histories are left out, because they have no times"


def page_rows(
    source: Source, columns: Mapping[str, SourceColumn], layout: Layout
) -> tuple[Source, dict[str, SourceColumn]]:
    """A clicked item that is not on its page, or has none, becomes a plain event."""
    page, notes = columns["item_id"], ["each item of a page counts as a row"]
    if "clicked" in layout.columns:
        items, clicked = _listed(page, source.typed), _listed(columns["clicked"], source.typed)
    else:
        items, clicked = _of_mind(page.text)
        notes.append(NO_HISTORY)
    along = [name for name in columns if name == "position" or name in layout.per_item]
    lists = "".join(f", {_listed(columns[name], source.typed)} AS {quoted(f'{name} list')}" for name in along)
    # A row with no item at all is kept as a blank, so that it is counted as skipped.
    rows = f"""(
        SELECT *, unnest("all items") AS "page item", generate_subscripts("all items", 1) AS "item place"
        FROM (
            SELECT *, len("page items") AS "page size", "page items" || list_filter(
                if(len("page items" || "page clicks") = 0, [NULL], "page clicks"),
                lambda id: list_contains("page items", id) IS NOT true) AS "all items"
            FROM (
                SELECT *, {items} AS "page items", {clicked} AS "page clicks" {lists}
                FROM {source.rows} WHERE ({source.is_header}) IS NOT true)))"""
    cells = {
        "item_id": """nullif("page item", '')""",
        "label": """list_contains("page clicks", "page item")::TINYINT""",
        "position": '"item place" - 1',
    }
    for name in along:
        values = quoted(f"{name} list")
        uneven = refusal(name, columns[name].text, "does not have one entry for each item of its row.")
        cells[name] = f"""CASE WHEN len({values}) <= 1 THEN {values}[1]
            WHEN len({values}) = "page size" THEN nullif({values}["item place"], '') ELSE {uneven} END"""
    spread = {name: column for name, column in columns.items() if name != "clicked"}
    for name, cell in cells.items():
        text = (
            cell if name == "item_id" else f'CASE WHEN "item place" <= "page size" THEN ({cell})::VARCHAR END'
        )
        spread[name] = SourceColumn(
            name, text, f"to_json({text})", page.rounded if name == "item_id" else "false"
        )
    return replace(
        source, rows=rows, is_header="false", notes=[*source.notes, *notes], has_events=True
    ), spread


def _listed(column: SourceColumn, typed: bool) -> str:
    """SQL for a cell's values: of a list, of one as JSON, Python or NumPy prints it, or joined by `|`."""
    text = column.text
    own = f"WHEN {column.nested} THEN {column.json} ->> '$[*]'" if typed else ""
    words = literal(r"""[^\s,\[\]{}"']+""")
    values = f"""CASE WHEN {text} IS NULL {"" if typed else f"OR {among(text, MISSING)}"} THEN [] {own}
        WHEN regexp_full_match({text}, '(?s)[\\[{{].*[\\]}}]') THEN coalesce(
            TRY_CAST(replace({text}, chr(39), '"') AS JSON) ->> '$[*]', regexp_extract_all({text}, {words}))
        ELSE string_split({text}, '|') END"""
    # A dataframe writes 17850 as 17850.0 in a column that has a gap.
    whole = r"regexp_replace(value, '^(\d+)\.0+$', '\1')"
    return f"list_transform({values}, lambda value: trim(if(contains(value, '.0'), {whole}, value), ' '))"


def _of_mind(text: str) -> tuple[str, str]:
    """From `N3-0 N4-1`."""
    unlabelled = refusal("item_id", text, "does not say which items were clicked, as N3-0 N4-1 does.")
    entries = f"""CASE WHEN {text} IS NULL THEN []
        WHEN regexp_full_match({text}, '\\S+-[01]( \\S+-[01])*') THEN string_split({text}, ' ')
        ELSE {unlabelled} END"""
    clicked = f"list_filter({entries}, lambda entry: suffix(entry, '1'))"
    ids = "list_transform({}, lambda entry: entry[:-3])".format
    return ids(entries), ids(clicked)
