"""Write a file or a folder so that it appears whole or not at all, even after a kill or a power cut."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

LOCK = "penchant.lock"


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """A path to write to, which replaces `path` if the block succeeds."""
    with draft_in(path.parent) as draft:
        yield draft
        commit(draft, path)


@contextmanager
def draft_in(folder: Path) -> Iterator[Path]:
    """An unused path in a hidden, temporary subfolder. Those that killed processes left are removed."""
    _remove_abandoned_drafts(folder)
    scratch = Path(tempfile.mkdtemp(prefix=".draft-", dir=folder))
    try:
        with (scratch / "new.lock").open("wb") as lock:
            with suppress(OSError):  # on a filesystem without locks, no draft counts as abandoned
                fcntl.flock(lock, fcntl.LOCK_EX)
                Path(lock.name).rename(scratch / LOCK)  # only now, so that nobody finds it unlocked
            yield scratch / "draft"
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def commit(draft: Path, path: Path) -> None:
    """Flush a file, or a folder of files, to disk and rename it to `path`."""
    for written in (*draft.glob("*"), draft):
        _fsync(written)
    draft.replace(path)
    _fsync(path.parent)


def _remove_abandoned_drafts(folder: Path) -> None:
    for path in list(folder.glob(f".draft-*/{LOCK}")):
        with suppress(OSError):
            with path.open("r+b") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # fails while its writer lives
            shutil.rmtree(path.parent)


def _fsync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
