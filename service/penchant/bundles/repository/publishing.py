"""Adding a version to a folder of models."""

import itertools
import logging
import os
import shlex
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from penchant.bundles.bundle import MANIFEST, Bundle, Manifest, seal
from penchant.bundles.repository import held_place, versions
from penchant.bundles.repository.layout import (
    CHECKPOINTS,
    CLAIMS,
    HELD,
    MODEL_NAME,
    VERSION,
    address,
    checkpoint_of,
    folder_of,
    in_bucket,
    numbered,
)
from penchant.bundles.repository.storage import storage_of
from penchant.errors import BucketRefusal, BucketUnavailable, UserError
from penchant.system.atomic import draft_in

log = logging.getLogger(__name__)


def model_folder(models: Path, name: str) -> Path:
    """Make the folder of a model's versions. Call it before long work, so that a bad name costs nothing."""
    if not MODEL_NAME.fullmatch(name):
        raise UserError(f"a model's name is up to 64 letters, digits, '_', '.' and '-', so not {name!r}")
    storage, folder = storage_of(models), models / name
    local = storage.local(folder)
    try:
        (local / CLAIMS).mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=local).close()
    except OSError as error:
        raise UserError(f"cannot write to {local}: {error.strerror}. Choose another --out") from error
    if in_bucket(folder):
        storage.subfolders(folder)  # a read gives up on a silent bucket sooner than a write
        storage.create(folder / CLAIMS / "0")
    return folder


def publish(
    folder: Path,
    write: Callable[[Path], Manifest],
    check: Callable[[Path], object],
    checkpoint: Path | None = None,
) -> Path:
    """Have `write` fill a hidden folder and `check` accept it, then make that the next version."""
    storage = storage_of(folder)
    with draft_in(storage.local(folder)) as draft:
        draft.mkdir()
        manifest = write(draft)
        seal(draft, manifest)
        check(draft)
        version = _claim_version(folder)
        if checkpoint:
            storage.put_file(checkpoint, checkpoint_of(folder, version.name))
        if manifest.verdict and manifest.verdict.outcome == "held":
            version = held_place(version)
        storage.put_version(draft, version)
        return version


def promote(version: Path) -> Path:
    """Publish a held version. It gets a new number if a later one has been published, so as to serve."""
    storage, folder = storage_of(version), folder_of(version)
    held, version = folder / HELD / version.name, folder / version.name
    if not (VERSION.fullmatch(held.name) and storage.has_version(held)):
        raise UserError(_why_not_held(version))
    bundle = storage.fetch_version(held)
    Bundle(bundle)
    later = [folder / str(each) for each in versions(folder) if each >= int(held.name)]
    if copies := [each for each in later if _is_copy(each, held)]:  # an earlier attempt got this far
        version = copies[0]
    else:
        if later:
            version = _claim_version(folder)
            with tempfile.TemporaryDirectory() as scratch, suppress(FileNotFoundError):
                checkpoint = storage.fetch_file(checkpoint_of(folder, held.name), Path(scratch))
                storage.put_file(checkpoint, checkpoint_of(folder, version.name))
        storage.put_version(bundle, version)
    try:
        storage.remove_version(held)  # on a disk it has moved already
    except (BucketRefusal, BucketUnavailable) as error:
        log.warning("It is published, but the held copy remains: %s", error)
    return version


def rescue(checkpoint: Path, folder: Path) -> str:
    """Keep a checkpoint that could not be published where it will last, and say how to go on."""
    lasting = folder / CHECKPOINTS / checkpoint.name
    if in_bucket(folder):
        try:
            storage_of(folder).put_file(checkpoint, lasting)
        except (BucketRefusal, BucketUnavailable):
            if "KUBERNETES_SERVICE_HOST" in os.environ:
                return "The checkpoint could not be uploaded either, and ends with this pod. Train again"
            lasting = checkpoint
    command = ["penchant", "export", address(lasting), "--out", address(folder.parent), "--name", folder.name]
    return f"`{shlex.join(command)}` tries again"


def _is_copy(version: Path, held: Path) -> bool:
    storage = storage_of(held)
    with suppress(FileNotFoundError):
        return storage.read(version / MANIFEST) == storage.read(held / MANIFEST)
    return False


def _why_not_held(path: Path) -> str:
    is_version = VERSION.fullmatch(path.name)
    if is_version and storage_of(path).has_version(path):
        return f"{address(path)} is published already. To serve an older version, pin it"
    folder = path.parent if is_version else path
    held = [address(folder / str(version)) for version in versions(folder / HELD)]
    return f"{address(path)} is not a held version. {address(folder)} has: {', '.join(held) or 'none'}"


def _claim_version(folder: Path) -> Path:
    """A claim outlives its version, so that a number is never used twice, even by two runs at once."""
    storage, claims = storage_of(folder), folder / CLAIMS
    storage.local(claims).mkdir(parents=True, exist_ok=True)
    used = [*storage.subfolders(folder), *storage.subfolders(folder / HELD), *storage.files(claims)]
    numbers = map(str, itertools.count(max(numbered(used), default=0) + 1))
    return folder / next(number for number in numbers if storage.create(claims / number))
