"""A bundle is all that training hands to serving. It is published by rename and never changed."""

import hashlib
import itertools
import mmap
import re
import tempfile
from collections.abc import Callable, Iterable
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
import orjson
from pydantic import BaseModel, Field, ValidationError
from safetensors.numpy import load_file

from penchant.atomic import commit, draft_in
from penchant.errors import BundleError, UserError
from penchant.features import Feature
from penchant.history import RULE_VERSION, HistoryRule

FORMAT = 2
MANIFEST = "manifest.json"
PIN_FILE = "pin"
MODEL_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}")
VERSION = re.compile(r"[1-9][0-9]*")

Labels = Literal["impressions", "sampled", "imported"]


class Blend(BaseModel):
    """The weights of a logit's parts, as validation found them."""

    signals: float = 1.0
    sequence: float = 1.0
    prior: float = 0.0
    shift: float = 0.0

    def __call__(self, signals: Any, sequence: Any, prior: Any) -> Any:
        return self.signals * signals + self.sequence * sequence + self.prior * prior + self.shift


class SignalSettings(BaseModel):
    base_rate: float  # of clicks on impressions; 0 for a log of clicks alone
    floors: list[list[float]]  # the least traffic that the items' counters are trusted with
    complete: Blend = Blend()
    partial: Blend = Blend()  # when some signals are missing
    stale: Blend = Blend()  # when the items' counters are too quiet to be read at all


class Card(BaseModel):
    """What a trained model means. Checkpoints and bundles both carry it."""

    kind: str
    history: HistoryRule
    labels: Labels  # only "impressions" makes a score a click rate
    item_features: tuple[Feature, ...] = ()
    user_features: tuple[Feature, ...] = ()
    context_features: tuple[Feature, ...] = ()
    target: str | None = None  # the behaviour that is predicted; None for any
    step_behaviors: tuple[str, ...] | None = (
        None  # those that steps tell apart; None if steps are plain items
    )
    step_gaps: bool = False
    signals: SignalSettings | None = None
    popularity_prior: bool = False
    scale: float = 1.0  # score = sigmoid(scale * (logit + prior) + shift)
    shift: float = 0.0
    trained_on: tuple[int, int] | None = None  # first and last timestamp
    metrics: dict[str, float] = {}


class Cost(BaseModel):
    """Multiply-adds, from which a server estimates a request's work."""

    per_step: int
    per_candidate: int
    per_pair: int  # of a history step and a candidate

    def of_candidate(self, steps: int) -> int:
        return self.per_candidate + steps * self.per_pair

    def of(self, steps: int, candidates: int) -> int:
        return steps * self.per_step + candidates * (self.per_candidate + steps * self.per_pair)


class Probe(BaseModel):
    """A made-up request, with the scores that torch gave."""

    user_id: str
    history: list[str]
    candidates: list[str]
    context: dict[str, str] = {}
    scores: list[float] = []


class Stage(BaseModel):
    """One ONNX graph of a model. An engine may run a stage of a type that it knows in a faster way."""

    name: str
    type: str = "graph"
    kernel: dict[str, Any] | None = None  # its settings, if a fused kernel can take it over


class Manifest(Card):
    format: int = FORMAT
    stages: tuple[Stage, ...]  # the encoder, then the parts of `score` in the order in which they run
    cost: Cost
    probes: list[Probe] = Field(min_length=1)
    checksums: dict[str, str] = Field({}, min_length=1)  # filled in by `publish`

    @property
    def kernel(self) -> dict[str, dict[str, Any]]:
        """The settings of the stages that a fused kernel can take over, by name."""
        return {stage.name: stage.kernel for stage in self.stages if stage.kernel is not None}


class Bundle:
    """One version of a model, opened only if every file matches its checksum."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.manifest = _read_manifest(path)
        for name, expected in self.manifest.checksums.items():
            if _checksum(path / name) != expected:
                raise _damaged(path, f"{name} does not match its checksum")
        # Mapped now and parsed on demand, so that it outlives the folder's removal and costs nothing unused.
        with (path / "item_attributes.jsonl").open("rb") as file:
            self._attributes = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

    def has(self, name: str) -> bool:
        return name in self.manifest.checksums

    def table(self, name: str) -> np.ndarray:
        """Memory-mapped, so that workers share one copy."""
        return np.asarray(np.load(self.path / f"{name}.npy", mmap_mode="r"))

    def ids(self, name: str) -> list[str]:
        return orjson.loads((self.path / f"{name}.json").read_bytes())

    def graph(self, stage: str) -> bytes:
        return (self.path / graph_file(stage)).read_bytes()

    def tensors(self, name: str) -> dict[str, np.ndarray]:
        return load_file(self.path / f"{name}.safetensors")

    def item_attributes(self, row: int) -> dict[str, Any]:
        return orjson.loads(self._attributes[self._line_starts[row] : self._line_starts[row + 1]])

    @cached_property
    def _line_starts(self) -> np.ndarray:
        return np.r_[0, np.flatnonzero(np.frombuffer(self._attributes, np.uint8) == ord("\n")) + 1]


def graph_file(stage: str) -> str:
    return "encode.onnx" if stage == "encode" else f"score-{stage}.onnx"


def versions(model_folder: Path) -> list[int]:
    """Newest first."""
    return _numbered(entry for entry in model_folder.glob("*") if entry.is_dir())


def pinned_version(model_folder: Path) -> int | None:
    """A pin that cannot be read is version 0, which never exists: it must not unpin the model."""
    try:
        return max(0, int((model_folder / PIN_FILE).read_text(encoding="utf-8-sig")))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError):
        return 0


def wanted_versions(model_folder: Path, pin: int | None) -> list[int]:
    """The versions to try, in order. The first sound one is the model."""
    return versions(model_folder) if pin is None else [pin]


def version_folder(model_folder: Path, version: int) -> Path:
    path = model_folder / str(version)
    if not path.is_dir():
        cause = f"{path} is not there" if version else f"{model_folder / PIN_FILE} holds no version number"
        raise BundleError(f"{cause}. Pin a version that exists, or remove the pin")
    return path


def model_names(models: Path) -> list[str]:
    return sorted(
        path.name for path in models.glob("*") if MODEL_NAME.fullmatch(path.name) and versions(path)
    )


def model_folder(models: Path, name: str) -> Path:
    """Make the folder of a model's versions. Call it before long work, so that a bad name costs nothing."""
    if not MODEL_NAME.fullmatch(name):
        raise UserError(f"a model's name is up to 64 letters, digits, '_', '.' and '-', so not {name!r}")
    try:
        (models / name / ".claimed").mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=models / name).close()
    except OSError as error:
        raise UserError(f"cannot write to {models / name}: {error.strerror}. Choose another --out") from error
    return models / name


def publish(folder: Path, write: Callable[[Path], Manifest], check: Callable[[Path], object]) -> Path:
    """Have `write` fill a hidden folder and `check` accept it, then rename it to the next version."""
    with draft_in(folder) as draft:
        draft.mkdir()
        manifest = write(draft)
        manifest.checksums = {file.name: _checksum(file) for file in sorted(draft.iterdir())}
        (draft / MANIFEST).write_text(manifest.model_dump_json(), encoding="utf-8")
        check(draft)
        for file in draft.iterdir():
            file.chmod(0o444)  # a server has these mapped: a write would change its scores
        version = folder / str(_claim_version(folder))
        commit(draft, version)
        return version


def _claim_version(folder: Path) -> int:
    """A claim outlives its version, so that a number is never used twice, even by two runs at once."""
    claims = folder / ".claimed"
    for version in itertools.count(max([0, *versions(folder), *_numbered(claims.iterdir())]) + 1):
        try:
            (claims / str(version)).touch(exist_ok=False)
        except FileExistsError:
            continue
        break
    return version


def _numbered(entries: Iterable[Path]) -> list[int]:
    return sorted((int(entry.name) for entry in entries if VERSION.fullmatch(entry.name)), reverse=True)


def _read_manifest(path: Path) -> Manifest:
    try:
        fields = orjson.loads((path / MANIFEST).read_bytes())
        if fields["format"] > FORMAT or fields["history"]["version"] > RULE_VERSION:
            raise BundleError(f"{path} was written by a newer Penchant. Upgrade this one to serve it")
        if fields["format"] == 1:
            fields["stages"] = [_stage_of_format_1(name, fields["kernel"]) for name in fields["stages"]]
        return Manifest.model_validate(fields)
    except OSError as error:
        raise _damaged(path, f"{MANIFEST} cannot be read ({error.strerror})") from error
    except (orjson.JSONDecodeError, ValidationError, KeyError, TypeError, AttributeError) as error:
        raise _damaged(path, f"{MANIFEST} is not a manifest") from error


def _stage_of_format_1(name: str, kernels: dict[str, Any]) -> Stage:
    """Format 1 declared no types, but they follow from a stage's name and settings."""
    kernel = kernels.get(name)
    types = {
        "attend": "bilinear_attention" if kernel and "slopes" not in kernel else "mlp_attention",
        "evolve": "recurrence",
        "pool": "pool",
        "head": "interest_head" if kernel else "graph",
    }
    return Stage(name=name, type=types.get(name, "graph"), kernel=kernel)


def _checksum(file: Path) -> str:
    try:
        with file.open("rb") as content:
            return hashlib.file_digest(content, "sha256").hexdigest()
    except OSError as error:
        raise _damaged(file.parent, f"{file.name} cannot be read ({error.strerror})") from error


def _damaged(path: Path, cause: str) -> BundleError:
    return BundleError(f"the bundle {path} is damaged: {cause}. Copy it again, or export it anew")
