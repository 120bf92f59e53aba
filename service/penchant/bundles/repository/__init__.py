"""A folder of models, on a disk or in a bucket: which versions it has, and which of them should serve.

MODELS/name/3/                  a bundle
MODELS/name/_held/4/            one that the gate held back, where no server looks
MODELS/name/checkpoints/3.pt    what training can go on from
MODELS/name/pin                 the version to serve, if not the newest
"""

import logging
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TypeVar

from penchant.bundles.repository.layout import HELD, MODEL_NAME, PIN_FILE, VERSION, address, numbered
from penchant.bundles.repository.storage import storage_of
from penchant.errors import BucketUnavailable, BundleError

log = logging.getLogger(__name__)

Opened = TypeVar("Opened")


def model_names(models: Path) -> list[str]:
    names = filter(MODEL_NAME.fullmatch, storage_of(models).subfolders(models))
    return sorted(name for name in names if _is_model(models / name))


def _is_model(folder: Path) -> bool:
    try:
        return any(_versions(folder))
    except BundleError as fault:  # which must not stop the other models
        log.error("%s", fault)
        return False


def versions(folder: Path) -> list[int]:
    """Newest first."""
    return list(_versions(folder))


def _versions(folder: Path) -> Iterator[int]:
    """Lazily, because each costs a bucket a request."""
    storage = storage_of(folder)
    return (each for each in numbered(storage.subfolders(folder)) if storage.has_version(folder / str(each)))


def pinned_version(folder: Path) -> int | None:
    """A pin that cannot be read is version 0, which never exists: it must not unpin the model."""
    try:
        pin = storage_of(folder).read(folder / PIN_FILE)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError:
        return 0
    try:
        return max(0, int(pin.decode("utf-8-sig")))
    except ValueError:
        return 0


def wanted_versions(folder: Path, pin: int | None) -> Iterable[int]:
    """The versions to try, in order. The first sound one is the model."""
    return _versions(folder) if pin is None else [pin]


def fetch_version(folder: Path, version: int) -> Path:
    """Where its bundle lies on this machine."""
    storage, path = storage_of(folder), folder / str(version)
    if not storage.has_version(path):
        cause = "is not there" if version else "holds no version number"
        raise BundleError(
            f"{address(path if version else folder / PIN_FILE)} {cause}. "
            "Pin a version that exists, or remove the pin"
        )
    return storage.fetch_version(path)


def open_version(path: Path, open_: Callable[[Path], Opened]) -> Opened:
    """Open `MODELS/name` at its pinned or newest sound version, or exactly `MODELS/name/version`."""
    storage = storage_of(path)
    for exact in (path, held_place(path)) if VERSION.fullmatch(path.name) else (path,):
        if storage.has_manifest(exact):
            return open_(storage.fetch_version(exact))
    faults = []
    for version in wanted_versions(path, pinned_version(path)):
        try:
            opened = open_(fetch_version(path, version))
        except BundleError as fault:
            faults.append(fault)
            continue
        for skipped in faults:
            log.warning("using version %d, because %s", version, skipped)
        return opened
    inside = [address(path / name) for name in model_names(path)]
    remedy = f"Name one of {', '.join(inside)}" if inside else "`penchant train` publishes one"
    raise faults[0] if faults else BundleError(f"there is no model at {address(path)}. {remedy}")


def held_place(version: Path) -> Path:
    return version.parent / HELD / version.name


def at_hand(models: Path) -> Path:
    """`models`, or while its bucket does not answer, this machine's copy of what served last."""
    try:
        model_names(models)
    except BucketUnavailable:
        if not model_names(copies := storage_of(models).local(models)):
            raise
        return copies
    return models
