"""Removing a model's old versions, and telling which of them are in use."""

import fcntl
import os
import weakref
from contextlib import suppress
from pathlib import Path

from penchant.bundles.bundle import MANIFEST, Bundle
from penchant.bundles.repository import fetch_version, pinned_version, versions
from penchant.bundles.repository.layout import CHECKPOINTS, HELD, PIN_FILE, address, checkpoint_of, numbered
from penchant.bundles.repository.storage import storage_of
from penchant.errors import BundleError


def prune(folder: Path, keep: int, servers_pin: int | None = None) -> list[int]:
    """Keep the newest `keep` versions, as many held ones that are no older, and any that may be serving.

    Returns the numbers of the others, which are removed with their checkpoints.
    """
    storage, published, pin = storage_of(folder), versions(folder), pinned_version(folder)
    if pin == 0:
        raise BundleError(f"{address(folder / PIN_FILE)} holds no version number")
    spared = {pin, servers_pin, next((each for each in published if _is_sound(folder, each)), None)}
    oldest_kept = published[keep - 1] if len(published) >= keep else 0
    surplus_held = versions(folder / HELD)[keep:]
    # By their files too, so that what an interrupted upload or removal left goes as well.
    checkpoints = [name.removesuffix(".pt") for name in storage.files(folder / CHECKPOINTS)]
    found = set(numbered([*storage.subfolders(folder), *storage.subfolders(folder / HELD), *checkpoints]))
    old = {each for each in found if each < oldest_kept} | (set(surplus_held) - set(published))
    removed = sorted(each for each in old - spared if not _is_in_use(storage.local(folder / str(each))))
    for version in removed:
        storage.remove_version(folder / str(version))
        storage.remove_version(folder / HELD / str(version))
        storage.remove_file(checkpoint_of(folder, version))
    return removed


def mark_in_use(bundle: Path, user: object) -> None:
    """Until `user` is gone or its process ends. A lock needs no right to write, which servers often lack."""
    with suppress(OSError):  # not every filesystem has locks
        descriptor = os.open(bundle / MANIFEST, os.O_RDONLY)
        weakref.finalize(user, os.close, descriptor)
        fcntl.flock(descriptor, fcntl.LOCK_SH)


def _is_in_use(bundle: Path) -> bool:
    try:
        with (bundle / MANIFEST).open("rb") as manifest:
            fcntl.flock(manifest, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def _is_sound(folder: Path, version: int) -> bool:
    with suppress(BundleError):
        return bool(Bundle(fetch_version(folder, version)))
    return False
