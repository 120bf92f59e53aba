"""Vocabularies: the ids that another model's rows stand for."""

from collections.abc import Sequence
from pathlib import Path

from penchant.errors import UserError
from penchant.records.ids import check_id


def read_ids(path: Path) -> list[str]:
    """One id a line. Blank lines count, except at the end, because a line's place is its row."""
    try:
        text = path.read_text(encoding="utf-8-sig").rstrip()
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8, one id a line") from error
    return [line.strip() for line in text.split("\n")] if text else []


def check_ids(ids: Sequence[str], what: str, first_line: int = 1) -> Sequence[str]:
    lines: dict[str, int] = {}
    for line, id_ in enumerate(ids, first_line):
        try:
            check_id(id_)
        except UserError as error:
            raise UserError(f"{what}, line {line}: {error}, so not {id_[:40]!r}") from None
        if lines.setdefault(id_, line) != line:
            raise UserError(f"{what} has {id_!r} on lines {lines[id_]} and {line}. Give each row its own id")
    return ids
