"""Put a file before DuckDB, which reads UTF-8 from a regular file, plain or in gzip or zstd."""

import bz2
import glob
import gzip
import lzma
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from penchant.errors import UserError
from penchant.logs.database import literal

PACKINGS = {
    b"\x1f\x8b": "gzip",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"BZh9": "bzip2",
    b"\xfd7zXZ": "xz",
    b"PAR1": "parquet",
    b"PK\x03\x04": "zip",
}
OPENERS: dict[str, Callable[..., Any]] = {"none": open, "gzip": gzip.open, "bzip2": bz2.open, "xz": lzma.open}


@dataclass(frozen=True)
class File:
    path: Path
    packing: str
    scratch: Path  # a folder for copies, which lasts until the rows are loaded

    @classmethod
    def at(cls, path: Path, encoding: str, scratch: Path) -> "File":
        if not path.is_file():  # a pipe can be read only once
            with path.open("rb") as pipe, (scratch / "piped").open("wb") as copy:
                shutil.copyfileobj(pipe, copy)
            path = scratch / "piped"
        with path.open("rb") as stream:
            start = stream.read(8)
        packing = next((name for magic, name in PACKINGS.items() if start.startswith(magic)), "none")
        if packing == "zip":
            raise UserError("this is a zip archive or a workbook. Unpack it, or save the sheet as CSV.")
        if packing == "zstd" and encoding != "utf-8":
            raise UserError(f"a zstd file must hold UTF-8, not {encoding}. Unpack it with `zstd -d`.")
        file = cls(path.absolute(), packing, scratch)
        if packing in ("bzip2", "xz") or (encoding != "utf-8" and packing != "parquet"):
            return file.plain_copy(encoding, newline="")
        return file

    def plain_copy(self, encoding: str = "utf-8", newline: str | None = None) -> "File":
        """The text in UTF-8, unpacked. `newline` is as for `open`: by default all line ends become one."""
        if self.packing not in OPENERS:
            return self
        target = self.scratch / f"{len(list(self.scratch.iterdir()))}.txt"
        with (
            OPENERS[self.packing](self.path, "rt", encoding=encoding, newline=newline) as text,
            target.open("w", encoding="utf-8", newline="") as copy,
        ):
            shutil.copyfileobj(text, copy)
        return File(target, "none", self.scratch)

    @property
    def arguments(self) -> str:
        """The start of a call to a DuckDB reader, which would otherwise find patterns in the path."""
        compression = {"parquet": "", "none": ", compression = 'uncompressed'"}.get(
            self.packing, f", compression = '{self.packing}'"
        )
        return f"{literal(glob.escape(str(self.path)))}, hive_partitioning = false{compression}"
