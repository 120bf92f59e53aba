"""Put a file before DuckDB, which reads UTF-8 from a regular file, plain or in gzip or zstd."""

import bz2
import codecs
import glob
import gzip
import io
import lzma
import re
import shutil
import sys
import tarfile
import zipfile
import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import IO, Any, TextIO

from penchant.errors import UserError
from penchant.files.database import literal
from penchant.files.reading import archives
from penchant.files.reading.layout import Layout

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

MAX_LINE_BYTES = 2_000_000
START_LINES, START_CHARACTERS = 100, 2**18  # where the header must be
LONG_ROW = "a row is over 2 MB long. Remove the column that makes it so, or use Parquet."
UNPACKING_ERRORS = (
    EOFError,
    lzma.LZMAError,
    zlib.error,
    zstd.ZstdError,
    zipfile.BadZipFile,
    tarfile.TarError,
)
PACKINGS = {
    b"\x1f\x8b": "gzip",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"BZh": "bzip2",
    b"\xfd7zXZ": "xz",
    b"PAR1": "parquet",
    b"PK\x03\x04": "zip",
    b"\xd0\xcf\x11\xe0": "xls",
}
OPENERS: dict[str, Callable[..., Any]] = {
    "uncompressed": open,
    "gzip": gzip.open,
    "zstd": zstd.open,
    "bzip2": bz2.open,
    "xz": lzma.open,
}


def _packing(path: Path) -> str:
    with path.open("rb") as stream:
        start = stream.read(8)
    return next((name for magic, name in PACKINGS.items() if start.startswith(magic)), "uncompressed")


def open_unpacked(path: Path) -> IO[bytes]:
    return OPENERS.get(_packing(path), open)(path, "rb")


def is_parquet(path: Path) -> bool:
    return path.is_file() and _packing(path) == "parquet"


def _unpack(path: Path, to: Path) -> str | None:
    """If this is an archive of one file, copy that out and return its name."""
    packing = _packing(path)
    if packing == "zip" and not archives.is_workbook(path):
        return archives.unpack_zip(path, to)
    if packing in OPENERS:
        with OPENERS[packing](path, "rb") as stream:
            is_tar = stream.read(tarfile.BLOCKSIZE)[257:263] in (b"ustar\0", b"ustar ")
            stream.seek(0)
            if is_tar:
                return archives.unpack_tar(path, stream, to)
            if packing in ("bzip2", "xz"):
                archives.unpack_stream(path, stream, to)
                return path.stem
            if packing != "uncompressed":  # DuckDB reads it in place, and knows no limit
                for _ in archives.checked_chunks(path, stream):
                    pass
    return None


@dataclass(frozen=True)
class File:
    path: Path
    packing: str
    encoding: str
    scratch: Path  # a folder for copies, which lasts until the rows are loaded
    suffixes: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()

    @classmethod
    def at(cls, path: Path, layout: Layout, scratch: Path) -> "File":
        name = path.name
        if not path.is_file():  # a pipe can be read only once
            with path.open("rb") as pipe, (scratch / "piped").open("wb") as copy:
                shutil.copyfileobj(pipe, copy)
            path = scratch / "piped"
        if inner := _unpack(path, scratch / "unpacked"):
            name, path = inner, scratch / "unpacked"
        packing = _packing(path)
        if packing == "zip" and archives.is_workbook(path):
            sheets = archives.save_first_sheet(path, scratch / "sheet")
            notes = (f"only the sheet {sheets[0]!r} is read, of {len(sheets)}",) if sheets[1:] else ()
            return cls(scratch / "sheet", "uncompressed", "utf-8", scratch, notes=notes)
        if packing == "xls":
            raise UserError("this workbook is an old .xls, or has a password. Save it as .xlsx or CSV.")
        if packing in ("zip", "bzip2", "xz"):
            raise UserError("the archive holds another archive. Unpack it first.")
        suffixes = tuple(suffix.lower() for suffix in Path(name).suffixes[-2:])
        file = cls(path.absolute(), packing, layout.encoding_of(suffixes), scratch, suffixes)
        if file.encoding == "utf-8" or packing == "parquet":
            return file
        try:
            return file.copy("recoded", shutil.copyfileobj)
        except UnicodeError:
            raise file.not_text() from None

    def open(self, errors: str = "strict") -> TextIO:
        encoding = "utf-8-sig" if self.encoding == "utf-8" else self.encoding
        return OPENERS[self.packing](self.path, "rt", encoding=encoding, errors=errors, newline="")

    def first_lines(self) -> list[str]:
        with self.open() as text:
            return io.StringIO(text.read(START_CHARACTERS), newline="").readlines()[:START_LINES]

    def is_delimited(self) -> bool:
        """Neither Parquet nor JSON."""
        if self.packing == "parquet" or {".json", ".jsonl", ".ndjson"} & set(self.suffixes):
            return False
        return not re.match(r'\s*(\[\s*)?\{\s*"', "".join(self.first_lines()))

    def copy(self, name: str, write: Callable[[TextIO, TextIO], None]) -> "File":
        """A plain UTF-8 file, which `write(text, copy)` makes from this one."""
        with self.open() as text, (self.scratch / name).open("w", encoding="utf-8", newline="") as copy:
            write(text, copy)
        return replace(self, path=self.scratch / name, packing="uncompressed", encoding="utf-8")

    def not_text(self) -> UserError:
        line = 1
        with OPENERS[self.packing](self.path, "rb") as stream:
            pieces = iter(partial(stream.readline, MAX_LINE_BYTES), b"")
            try:
                for text in codecs.iterdecode(pieces, self.encoding):
                    line += text.count("\n")
            except UnicodeError:
                pass
        return UserError(
            f"line {line} is not {self.encoding} text. "
            "Name the file's encoding, such as --encoding cp1252 or --encoding utf-16."
        )

    @staticmethod
    def pattern(path: Path) -> str:
        """SQL for one path. DuckDB would otherwise find patterns in it."""
        return literal(glob.escape(str(path.absolute())))

    @property
    def arguments(self) -> str:
        """The start of a call to a DuckDB reader of text."""
        return f"{self.pattern(self.path)}, hive_partitioning = false, compression = '{self.packing}'"
