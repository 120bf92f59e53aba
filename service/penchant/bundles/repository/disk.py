"""Models in a local folder, where a rename publishes."""

import shutil
from contextlib import suppress
from pathlib import Path

from penchant.bundles.bundle import MANIFEST
from penchant.system.atomic import atomic_write, commit, draft_in


class Disk:
    def subfolders(self, folder: Path) -> list[str]:
        return [entry.name for entry in folder.glob("*") if entry.is_dir()]

    def files(self, folder: Path) -> list[str]:
        return [entry.name for entry in folder.glob("*") if entry.is_file()]

    def read(self, file: Path) -> bytes:
        return file.read_bytes()

    def has_manifest(self, version: Path) -> bool:
        return (version / MANIFEST).exists()

    def has_version(self, version: Path) -> bool:
        """Whether it has been published, sound or not."""
        return version.is_dir()

    def fingerprint(self, version: Path) -> list[object] | None:
        """Changes whenever one of its files does."""
        try:
            stats = [(file.name, file.stat()) for file in sorted(version.iterdir())]
        except OSError:
            return None
        return [(name, stat.st_ino, stat.st_size, stat.st_ctime_ns) for name, stat in stats]

    def local(self, path: Path) -> Path:
        """Its place on this machine, for copies and for unfinished work."""
        return path

    def fetch_version(self, version: Path) -> Path:
        return version

    def fetch_file(self, file: Path, scratch: Path) -> Path:
        """The file itself, or from a bucket a copy in the folder `scratch`."""
        return file

    def create(self, file: Path) -> bool:
        """Make an empty file, unless it exists. Of several who try at once, one succeeds."""
        try:
            file.touch(exist_ok=False)
        except FileExistsError:
            return False
        return True

    def put_file(self, source: Path, file: Path) -> None:
        file.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(file) as draft:
            shutil.copyfile(source, draft)

    def put_version(self, draft: Path, version: Path) -> None:
        """It appears whole or not at all."""
        version.parent.mkdir(exist_ok=True)
        commit(draft, version)

    def remove_version(self, version: Path) -> None:
        """It is gone at once, even if removing its files is then cut short."""
        with suppress(FileNotFoundError), draft_in(version.parent) as draft:
            version.rename(draft)

    def remove_file(self, file: Path) -> None:
        file.unlink(missing_ok=True)
