"""Models in S3, or in storage that speaks its protocol.

A bucket has no rename, so a version's manifest goes up last, and without it the version does not exist.
Bundles are mapped into memory, so each machine keeps checked copies, in the bucket's own layout.
"""

import fcntl
import hashlib
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path

from obstore.exceptions import AlreadyExistsError, BaseError, InvalidPathError, PreconditionError
from obstore.store import S3Store

from penchant.bundles.bundle import MANIFEST, Bundle
from penchant.bundles.repository.disk import Disk
from penchant.bundles.repository.layout import PIN_FILE, address, numbered
from penchant.errors import BucketRefusal, BucketUnavailable, BundleError
from penchant.system.atomic import atomic_write, commit, draft_in

COPIES_KEPT = 3  # of each model: the last ones used
PARTS_AT_ONCE = 4  # of 5 MB, which must all go up within the writer's timeout
BUCKET_NAME = re.compile(r"[A-Za-z0-9._-]+")
ENDPOINT = re.compile(r"https?://[!-~]+")
REFUSAL = re.compile(r"status code: (30[17]|40[0134]) |Received redirect")
CAUSE = re.compile(
    r"<Code>(\w+)</Code>|(\d{3} [A-Z][\w ]+)|(Connection refused|TimedOut|timed out|dns error)"
)


class S3Bucket:
    def __init__(self, name: str) -> None:
        if not BUCKET_NAME.fullmatch(name):
            raise BucketRefusal(f"s3:// needs a bucket's name, as in s3://bucket/prefix, not {name[:64]!r}")
        endpoints = sorted(value for key, value in os.environ.items() if key.startswith("AWS_ENDPOINT"))
        if not all(map(ENDPOINT.fullmatch, endpoints)):  # on which the library would panic
            raise BucketRefusal("AWS_ENDPOINT_URL must be like https://storage.example.com:9000")
        # A silent bucket is given up on soon, but a large file may take as long as it needs. A read timeout
        # would run while a part goes up, so the writer has none. Not all storage can delete in bulk.
        self._reader, self._writer = (
            S3Store(
                name,
                disable_bulk_delete=True,
                client_options={"allow_http": True, **timeouts},  # type: ignore[arg-type]
                retry_config={"max_retries": retries, "retry_timeout": timedelta(seconds=seconds)},
            )
            for timeouts, seconds, retries in (
                ({"timeout": "1h", "read_timeout": "5s"}, 5, 2),
                ({"timeout": "20m"}, 120, 8),
            )
        )
        self._service = hashlib.sha256(" ".join(endpoints).encode()).hexdigest()[:8]

    def subfolders(self, folder: Path) -> list[str]:
        copies = list(self.local(folder).glob("*"))  # before the listing, which could miss a newer copy
        names, _ = self._list(folder)
        for copy in copies:
            if copy.name not in names:
                _forget(copy)
        return names

    def files(self, folder: Path) -> list[str]:
        return list(self._list(folder)[1])

    def read(self, file: Path) -> bytes:
        """A pin is copied too, so that it holds through an outage."""
        if file.name != PIN_FILE:
            return self._get(file)
        copy = self.local(file)
        try:
            content = self._get(file)
        except FileNotFoundError:
            copy.unlink(missing_ok=True)
            raise
        if not copy.exists() or copy.read_bytes() != content:
            with _copying(copy), atomic_write(copy) as draft:
                draft.write_bytes(content)
        return content

    def has_manifest(self, version: Path) -> bool:
        was_copied = self.local(version).exists()
        with suppress(FileNotFoundError), self._reading(version / MANIFEST):
            self._reader.head(_key(version / MANIFEST))
            return True
        if was_copied:
            _forget(self.local(version))
        return False

    has_version = has_manifest

    def fingerprint(self, version: Path) -> list[object] | None:
        with suppress(BundleError):
            return list(self._list(version)[1].items())
        return None

    def local(self, path: Path) -> Path:
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        return cache.joinpath("penchant", f"s3-{self._service}", *path.parts[1:])

    def fetch_version(self, version: Path) -> Path:
        copy = self.local(version)
        with _copying(copy), (copy.parent / ".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # one worker downloads for all
            if not self._is_sound_copy(version):
                self._download_version(version)
            os.utime(copy)
            copies = [copy.parent / str(each) for each in numbered(Disk().subfolders(copy.parent))]
            for unused in sorted(copies, key=os.path.getmtime)[:-COPIES_KEPT]:
                shutil.rmtree(unused, ignore_errors=True)
        return copy

    def fetch_file(self, file: Path, scratch: Path) -> Path:
        with self._reading(file), (scratch / file.name).open("wb") as copy:
            for chunk in self._reader.get(_key(file)):
                copy.write(chunk)
        return scratch / file.name

    def create(self, file: Path) -> bool:
        created = self._put_if_absent(file)
        if created and self._put_if_absent(file):
            raise BucketRefusal(
                f"the storage of {address(file.parent.parent)} ignores conditional writes (If-None-Match), "
                "so two runs could overwrite each other's version. Upgrade it, or publish elsewhere"
            )
        return created

    def put_file(self, source: Path, file: Path) -> None:
        with _asking(file):
            self._writer.put(_key(file), source, max_concurrency=PARTS_AT_ONCE)

    def put_version(self, draft: Path, version: Path) -> None:
        for file in sorted(draft.iterdir(), key=lambda file: file.name == MANIFEST):
            self.put_file(file, version / file.name)

    def remove_version(self, version: Path) -> None:
        for name in sorted(self.files(version), key=lambda name: name != MANIFEST):
            self.remove_file(version / name)

    def remove_file(self, file: Path) -> None:
        with suppress(FileNotFoundError), _asking(file):
            self._writer.delete(_key(file))

    def _put_if_absent(self, file: Path) -> bool:
        with _asking(file), suppress(AlreadyExistsError, PreconditionError):
            self._writer.put(_key(file), b"", mode="create")
            return True
        return False

    def _get(self, file: Path) -> bytes:
        with self._reading(file):
            return bytes(self._reader.get(_key(file)).bytes())

    @contextmanager
    def _reading(self, file: Path) -> Iterator[None]:
        """Where the right to list covers only a prefix, S3 answers 403 for a key that is merely missing."""
        try:
            with _asking(file):
                yield
        except BucketRefusal:
            if file.name in self.files(file.parent):
                raise
            raise FileNotFoundError(f"there is no {address(file)}") from None

    def _list(self, folder: Path) -> tuple[list[str], dict[str, str | None]]:
        """The names of its subfolders, and each file's tag."""
        key = _key(folder)
        try:
            with _asking(folder):
                listing = self._reader.list_with_delimiter(key or None)
            prefixes, objects = listing["common_prefixes"], listing["objects"]
        except BundleError:
            # The library refuses a whole listing for one `folder//name`. Such keys sort before `folder/0`.
            with _asking(folder):
                below = self._reader.list(key or None, offset=str(Path(key, "0"))).collect()
            prefixes = [
                str(up) for each in below for up in Path(each["path"]).parents if up.parent == Path(key)
            ]
            objects = [each for each in below if Path(each["path"]).parent == Path(key)]
        names = {Path(prefix).name for prefix in prefixes}
        return sorted(names), {
            Path(each["path"]).name: each["e_tag"] for each in objects if each["path"] != key
        }

    def _is_sound_copy(self, version: Path) -> bool:
        copy = self.local(version)
        with suppress(FileNotFoundError, BundleError):
            return (copy / MANIFEST).read_bytes() == self._get(version / MANIFEST) and bool(Bundle(copy))
        return False

    def _download_version(self, version: Path) -> None:
        copy = self.local(version)
        with draft_in(copy.parent) as draft:
            draft.mkdir()
            for name in self.files(version):
                with suppress(FileNotFoundError):  # removed just now, which the check will tell
                    self.fetch_file(version / name, draft).chmod(0o444)
            try:
                Bundle(draft)
            except BundleError as fault:
                raise BundleError(str(fault).replace(str(draft), address(version))) from None
            shutil.rmtree(copy, ignore_errors=True)
            commit(draft, copy)


def _key(path: Path) -> str:
    return "/".join(path.parts[2:])


def _forget(copy: Path) -> None:
    """Drop a removed version's copy, or it would serve again after a restart during an outage."""
    if (copy / MANIFEST).exists():
        shutil.rmtree(copy, ignore_errors=True)


@contextmanager
def _asking(path: Path) -> Iterator[None]:
    """The library's errors run to many lines, and most have one type, so their text is read."""
    try:
        yield
    except FileNotFoundError as error:
        if "NoSuchBucket" in str(error):
            raise _refusal(path, error) from error
        raise
    except InvalidPathError as error:
        key = str(error).split('"')[1]
        raise BundleError(
            f"{address(path)} cannot be listed while it has the key {key!r}. Remove it"
        ) from error
    except BaseError as error:
        if REFUSAL.search(str(error)) or type(error).__name__ != "GenericError":
            raise _refusal(path, error) from error
        raise BucketUnavailable(
            f"{address(path)} cannot be reached ({_cause(error)}). "
            "Check the network, AWS_ENDPOINT_URL and the credentials"
        ) from error


def _refusal(path: Path, error: Exception) -> BucketRefusal:
    return BucketRefusal(
        f"{address(path)} was refused ({_cause(error)}). "
        "Check that the bucket exists, and AWS_REGION, AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
    )


def _cause(error: Exception) -> str:
    found = [group for match in CAUSE.findall(str(error)) for group in match if group]
    return ", ".join(dict.fromkeys(found)) or str(error).splitlines()[0]


@contextmanager
def _copying(copy: Path) -> Iterator[None]:
    """A full disk is no fault of the version, which is tried again."""
    try:
        copy.parent.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise BucketUnavailable(
            f"cannot keep a copy in {copy.parent}: {error.strerror}. Free some space, or set XDG_CACHE_HOME"
        ) from error
