"""Put a file before DuckDB, which reads UTF-8 from a regular file, plain or in gzip or zstd."""

import bz2
import glob
import gzip
import lzma
import shutil
import sys
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from penchant.datafiles.database import literal
from penchant.errors import UserError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

UNPACKING_ERRORS = (EOFError, lzma.LZMAError, zlib.error, zstd.ZstdError)
PACKINGS = {
    b"\x1f\x8b": "gzip",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"BZh": "bzip2",
    b"\xfd7zXZ": "xz",
    b"PAR1": "parquet",
    b"PK\x03\x04": "zip",
}
OPENERS: dict[str, Callable[..., TextIO]] = {
    "uncompressed": open,
    "gzip": gzip.open,
    "zstd": zstd.open,
    "bzip2": bz2.open,
    "xz": lzma.open,
}


@dataclass(frozen=True)
class File:
    path: Path
    packing: str
    encoding: str
    scratch: Path  # a folder for copies, which lasts until the rows are loaded

    @classmethod
    def at(cls, path: Path, encoding: str, scratch: Path) -> "File":
        if not path.is_file():  # a pipe can be read only once
            with path.open("rb") as pipe, (scratch / "piped").open("wb") as copy:
                shutil.copyfileobj(pipe, copy)
            path = scratch / "piped"
        with path.open("rb") as stream:
            start = stream.read(8)
        packing = next((name for magic, name in PACKINGS.items() if start.startswith(magic)), "uncompressed")
        if packing == "zip":
            raise UserError("this is a zip archive or a workbook. Unpack it, or save the sheet as CSV.")
        file = cls(path.absolute(), packing, encoding, scratch)
        if packing in ("bzip2", "xz") or (encoding != "utf-8" and packing != "parquet"):
            return file.copy("recoded", shutil.copyfileobj)
        return file

    def open(self) -> TextIO:
        encoding = "utf-8-sig" if self.encoding == "utf-8" else self.encoding
        return OPENERS[self.packing](self.path, "rt", encoding=encoding, newline="")

    def copy(self, name: str, write: Callable[[TextIO, TextIO], None]) -> "File":
        """A plain UTF-8 file, which `write(text, copy)` makes from this one."""
        with self.open() as text, (self.scratch / name).open("w", encoding="utf-8", newline="") as copy:
            write(text, copy)
        return File(self.scratch / name, "uncompressed", "utf-8", self.scratch)

    @property
    def arguments(self) -> str:
        """The start of a call to a DuckDB reader, which would otherwise find patterns in the path."""
        compression = "" if self.packing == "parquet" else f", compression = '{self.packing}'"
        return f"{literal(glob.escape(str(self.path)))}, hive_partitioning = false{compression}"
