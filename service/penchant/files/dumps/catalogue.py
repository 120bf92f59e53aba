"""The live catalogue as JSON Lines that read back exactly.

The reader of users' files tidies names, turns values into text and takes null as a blank. So a dump's
lines start with a mark, by which `ingest` knows to take them as written. `train` reads them as any file.
"""

from collections.abc import Iterable, Iterator
from pathlib import Path

import orjson

from penchant.bundles.text import VECTOR_PREFIX
from penchant.errors import UserError
from penchant.files.reading.files import UNPACKING_ERRORS, open_unpacked
from penchant.records.history import MAX_ID_BYTES, Item
from penchant.system.atomic import atomic_write

MARK = b'{"penchant_dump":1,'


def write_catalogue(path: Path, items: Iterable[Item]) -> int:
    """Write the items, and count them. A failure leaves no file."""
    count = 0
    try:
        with atomic_write(path) as draft, draft.open("wb") as file:
            for item_id, attributes, available in items:
                # A text's vector is left out, since a server works it out again.
                given = {
                    name: value for name, value in attributes.items() if not name.startswith(VECTOR_PREFIX)
                }
                record = {"item_id": item_id, "available": available, **given}
                file.write(MARK + orjson.dumps(record)[1:] + b"\n")
                count += 1
    except OSError as error:
        raise UserError(f"{path} cannot be written: {error.strerror}. Check the folder") from None
    return count


def is_catalogue_dump(path: Path) -> bool:
    try:
        if not path.is_file():  # a pipe can be read only once
            return False
        with open_unpacked(path) as file:
            return file.read(len(MARK)) == MARK
    except (OSError, *UNPACKING_ERRORS):
        return False  # the usual reader explains it


def read_catalogue(path: Path) -> Iterator[Item]:
    number = 1
    try:
        with open_unpacked(path) as file:
            for line in file:
                if line.strip():
                    yield _item(orjson.loads(b"{" + line.removeprefix(MARK)))
                number += 1
    except (ValueError, KeyError, OSError, *UNPACKING_ERRORS):
        raise UserError(
            f"{path}: line {number:,} is not as `penchant dump` wrote it. Copy the file again"
        ) from None


def _item(record: dict) -> Item:
    item_id, available = record.pop("item_id"), record.pop("available")
    is_id = isinstance(item_id, str) and 0 < len(item_id.encode()) <= MAX_ID_BYTES and "\0" not in item_id
    is_flat = not any(isinstance(value, dict) for value in record.values())
    if not (is_id and is_flat and isinstance(available, bool | None)):
        raise ValueError
    return Item(item_id, record, available)
