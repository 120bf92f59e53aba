"""Get the one file out of a zip or a tar, and the first sheet out of a workbook."""

import csv
import shutil
import tarfile
import zipfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import IO

from penchant.errors import UserError
from penchant.files.reading.paths import is_data

# Logs pack to a tenth or so. Far beyond that, a small file could fill the disk.
MAX_RATIO, ALWAYS_ALLOWED_BYTES = 200, 256 * 2**20


def check_size(archive: Path, unpacked_bytes: int) -> None:
    if unpacked_bytes > max(ALWAYS_ALLOWED_BYTES, MAX_RATIO * archive.stat().st_size):
        raise UserError(
            f"it unpacks to over {MAX_RATIO} times its size and over {ALWAYS_ALLOWED_BYTES >> 20} MB, "
            "which is the limit. If you trust it, unpack it yourself."
        )


def checked_chunks(archive: Path, stream: IO[bytes]) -> Iterator[bytes]:
    while chunk := stream.read(2**20):
        check_size(archive, stream.tell())
        yield chunk


def unpack_stream(archive: Path, stream: IO[bytes], to: Path) -> None:
    with to.open("wb") as copy:
        copy.writelines(checked_chunks(archive, stream))


def unpack_tar(archive: Path, stream: IO[bytes], to: Path) -> str:
    """Returns the file's name."""
    names, size = [], 0
    with tarfile.open(fileobj=stream, mode="r|") as tar:
        for member in tar:
            size += tarfile.BLOCKSIZE + member.size
            check_size(archive, size)
            if member.isfile() and is_data(PurePosixPath(member.name)):
                names.append(member.name)
                _only(names)
                with to.open("wb") as copy:
                    shutil.copyfileobj(tar.extractfile(member), copy)  # type: ignore[arg-type]
    return _only(names)


def is_workbook(archive: Path) -> bool:
    with zipfile.ZipFile(archive) as packed:
        check_size(archive, sum(member.file_size for member in packed.infolist()))
        return "xl/workbook.xml" in packed.namelist()


def unpack_zip(archive: Path, to: Path) -> str:
    """Returns the file's name."""
    with zipfile.ZipFile(archive) as packed:
        name = _only(
            [name for name in packed.namelist() if name[-1:] != "/" and is_data(PurePosixPath(name))]
        )
        try:
            with packed.open(name) as stream:
                unpack_stream(archive, stream, to)
        except RuntimeError:
            raise UserError("the archive has a password or a rare compression. Unpack it first.") from None
    return name


def _only(names: list[str]) -> str:
    if len(names) != 1:
        found = f"several files, such as {names[0]!r} and {names[1]!r}" if names else "no file"
        raise UserError(f"the archive holds {found}. Unpack it, and name the files to read.")
    return names[0]


def save_first_sheet(workbook: Path, to: Path) -> list[str]:
    """As CSV. Returns the names of the sheets that hold cells and are not hidden."""
    from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

    try:
        with workbook.open("rb") as stream, to.open("w", encoding="utf-8", newline="") as copy:
            book = CalamineWorkbook.from_filelike(stream)
            sheets = [sheet for sheet in book.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]
            names = [sheet.name for sheet in sheets if sheet.visible == SheetVisibleEnum.Visible]
            if not sheets:
                raise UserError("the workbook has no sheet of cells.")
            sheet = book.get_sheet_by_name(names[0] if names else sheets[0].name, load_merged_cells=False)
            if sheet.height:
                csv.writer(copy).writerows(map(_cell_text, row) for row in sheet.iter_rows())
    except CalamineError as error:
        raise UserError(
            f"the workbook cannot be read ({error}). Clear any far-off cell, or save the sheet as CSV."
        ) from None
    return names


def _cell_text(value: object) -> str:
    # A spreadsheet keeps 15 digits, so a longer id comes out as 1.2e+17 and is refused as rounded.
    return f"{value:.15g}" if isinstance(value, float) else str(value)
