"""The disk or the bucket that holds a path. Both have the same methods, which `Disk` describes."""

import functools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from penchant.bundles.repository.disk import Disk
from penchant.bundles.repository.layout import in_bucket

if TYPE_CHECKING:
    from penchant.bundles.repository.bucket import S3Bucket

Fingerprint = Sequence[object]


def storage_of(path: Path) -> "Disk | S3Bucket":
    if not in_bucket(path):
        return Disk()
    settings = frozenset(pair for pair in os.environ.items() if pair[0].startswith("AWS_"))
    return _bucket("".join(path.parts[1:2]), settings)


@functools.lru_cache(8)
def _bucket(name: str, settings: object) -> "S3Bucket":
    """One client for each bucket and credentials, so that connections and tokens are used again."""
    from penchant.bundles.repository.bucket import S3Bucket  # its library is an extra

    return S3Bucket(name)
