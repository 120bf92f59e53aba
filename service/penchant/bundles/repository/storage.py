"""The few things that a folder of models needs from a disk or a bucket."""

import functools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from penchant.bundles.repository.disk import Disk
from penchant.bundles.repository.layout import in_bucket

Fingerprint = Sequence[object]


class Storage(Protocol):
    def subfolders(self, folder: Path) -> list[str]: ...

    def files(self, folder: Path) -> list[str]: ...

    def read(self, file: Path) -> bytes: ...

    def has_manifest(self, version: Path) -> bool: ...

    def has_version(self, version: Path) -> bool:
        """Whether it has been published, sound or not."""

    def fingerprint(self, version: Path) -> Fingerprint | None:
        """Changes whenever one of its files does."""

    def local(self, path: Path) -> Path:
        """Its place on this machine, for copies and for unfinished work."""

    def fetch_version(self, version: Path) -> Path:
        """The bundle, on this machine."""

    def fetch_file(self, file: Path, scratch: Path) -> Path:
        """The file itself, or a copy in the folder `scratch`."""

    def create(self, file: Path) -> bool:
        """Make an empty file, unless it exists. Of several who try at once, one succeeds."""

    def put_file(self, source: Path, file: Path) -> None: ...

    def put_version(self, draft: Path, version: Path) -> None:
        """It appears whole or not at all."""

    def move_version(self, source: Path, version: Path) -> None:
        """Likewise."""


def storage_of(path: Path) -> Storage:
    if not in_bucket(path):
        return Disk()
    settings = frozenset(pair for pair in os.environ.items() if pair[0].startswith("AWS_"))
    return _bucket("".join(path.parts[1:2]), settings)


@functools.lru_cache(8)
def _bucket(name: str, settings: object) -> Storage:
    """One client for each bucket and credentials, so that connections and tokens are used again."""
    from penchant.bundles.repository.bucket import S3Bucket  # its library is an extra

    return S3Bucket(name)
