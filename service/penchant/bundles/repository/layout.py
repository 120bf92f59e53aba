"""The names in a folder of models."""

import re
from collections.abc import Iterable
from pathlib import Path

PIN_FILE = "pin"
HELD = "_held"  # which no model can be named
CHECKPOINTS = "checkpoints"
CLAIMS = ".claimed"
MODEL_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}")
VERSION = re.compile(r"[1-9][0-9]*")


def in_bucket(path: Path) -> bool:
    """`s3://bucket/prefix` travels as a `Path` like any folder, with the parts `s3:`, `bucket`, `prefix`."""
    return path.parts[:1] == ("s3:",)


def address(path: Path) -> str:
    """As a user writes it."""
    return "s3://" + "/".join(path.parts[1:]) if in_bucket(path) else str(path)


def numbered(names: Iterable[str]) -> list[int]:
    """Highest first."""
    return sorted(map(int, filter(VERSION.fullmatch, names)), reverse=True)


def is_held(version: Path) -> bool:
    return version.parent.name == HELD


def folder_of(version: Path) -> Path:
    """The model's."""
    return version.parent.parent if is_held(version) else version.parent


def checkpoint_of(folder: Path, version: int | str) -> Path:
    return folder / CHECKPOINTS / f"{version}.pt"
