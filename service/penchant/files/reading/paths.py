"""From the files, folders and globs that a user names to the files to read."""

import glob
import re
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePath

from penchant.errors import UserError

Paths = str | Path | Sequence[str | Path]


def _listed(paths: Paths) -> list[Path]:
    return [Path(paths)] if isinstance(paths, str | Path) else list(map(Path, paths))


def named(paths: Paths) -> str:
    """For a message."""
    first, *others = _listed(paths)
    return f"{first} and {len(others):,} more" if others else str(first)


def is_data(path: PurePath) -> bool:
    """Not `_SUCCESS`, `.DS_Store` or the like. A partition's column may start with `_`."""
    return not any(part.startswith((".", "_")) and "=" not in part and part != ".." for part in path.parts)


def find_files(paths: Paths) -> list[Path]:
    """Each file once, in the order given, and by name within a folder or a glob."""
    files = [file for path in _listed(paths) for file in _files_of(path)]
    if len(files) > 1:  # a shell's glob brings in markers, and Spark leaves empty parts
        files = [file for file in files if not file.is_file() or file.stat().st_size] or files
    return list({file.resolve(): file for file in files}.values())


def _files_of(path: Path) -> list[Path]:
    if path.is_dir():
        if (path / "_delta_log").is_dir():
            raise UserError("a Delta table also holds deleted rows. Export it as plain Parquet.")
        files = list(_within(path))
    elif not path.exists() and glob.escape(str(path)) != str(path):
        fixed = next(at for at, part in enumerate(path.parts) if glob.escape(part) != part)
        root, pattern = Path(*path.parts[:fixed]), "/".join(path.parts[fixed:])
        pattern = re.sub(r"\*\*(?=[^/])|(?<=[^/])\*\*", "*", pattern)  # pathlib refuses these
        found = [match for match in root.glob(pattern) if is_data(match.relative_to(root))]
        files = [file for match in found for file in _within(match)]
    else:
        return [path]
    if not files:
        raise UserError(f"no file was found in {path}. Check the folder or the pattern.")
    return sorted(files)


def _within(path: Path) -> Iterator[Path]:
    """Unlike `rglob`, this fails on a folder that it may not list."""
    if not path.is_dir():
        yield path
        return
    for child in path.iterdir():
        if is_data(Path(child.name)):
            yield from _within(child)


def partition_names(path: Path) -> list[str]:
    """The columns that Hive's folders, such as `day=2026-03-14`, give to the files in them."""
    return [part.partition("=")[0] for part in path.parent.parts if "=" in part[1:]]
