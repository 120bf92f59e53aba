"""A bundle is all that training hands to serving. It is published by rename and never changed."""

import hashlib
import mmap
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
import orjson
from numpy.typing import ArrayLike
from pydantic import BaseModel, Field, ValidationError, model_validator
from safetensors.numpy import load_file

from penchant.bundles.blend import Blend, blend_of_format_2
from penchant.bundles.features import Feature
from penchant.bundles.text import VECTOR_PREFIX, TextSettings
from penchant.errors import BundleError
from penchant.records.delays import Delays
from penchant.records.feedback import CLICK, FeedbackRule
from penchant.records.history import RULE_VERSION, HistoryRule

FORMAT = 3
MANIFEST = "manifest.json"

Labels = Literal["impressions", "sampled", "imported"]


class SignalSettings(BaseModel):
    base_rate: float = 0.0  # of clicks on impressions, at which every rate starts
    floors: list[list[float]]  # the least traffic that the items' counters are wholly trusted with


class HeadToHead(BaseModel):
    """A new version and the serving one, on the same events, which neither had learned from."""

    rows: int
    auc: float
    serving_auc: float
    standard_error: float  # of the difference


class Verdict(BaseModel):
    """What the gate made of a version."""

    outcome: Literal["passed", "held", "forced"]
    against: int | None = None  # the version that served then
    reasons: tuple[str, ...] = ()  # for holding it
    comparison: HeadToHead | None = None
    goals: dict[str, HeadToHead] = {}  # the same, for each goal


class Card(BaseModel):
    """What a trained model means. Checkpoints and bundles both carry it."""

    kind: str
    history: HistoryRule
    labels: Labels  # only "impressions" makes a score a click rate
    item_features: tuple[Feature, ...] = ()
    user_features: tuple[Feature, ...] = ()
    context_features: tuple[Feature, ...] = ()
    candidate_features: tuple[Feature, ...] = ()
    feedback: FeedbackRule | None = None  # None in older models, for which any event is a click
    target: str | None = None  # the behaviour that is predicted; None for clicks
    goals: tuple[str, ...] = ()  # further behaviours, whose chances come with each score
    delays: dict[str, Delays] = {}  # by outcome
    step_behaviors: tuple[str, ...] | None = None  # those that steps tell apart; None for plain items
    step_gaps: bool = False
    signals: SignalSettings | None = None
    text: TextSettings | None = None  # its vector is among the item features
    popularity_prior: bool = False
    blend: Blend = Blend()
    trained_on: tuple[int, int] | None = None  # first and last timestamp
    rows: int | None = None  # of the log that it was trained on
    metrics: dict[str, float] = {}
    verdict: Verdict | None = None

    @property
    def given_item_features(self) -> tuple[Feature, ...]:
        """Those that are columns of the items, which the text's vector is not."""
        return tuple(each for each in self.item_features if not each.name.startswith(VECTOR_PREFIX))

    @model_validator(mode="before")
    @classmethod
    def _upgraded(cls, fields: dict[str, Any]) -> dict[str, Any]:
        return fields | {"blend": blend_of_format_2(fields)} if "scale" in fields else fields

    @property
    def features(self) -> dict[str, tuple[Feature, ...]]:
        """By what they describe."""
        return {what: getattr(self, f"{what}_features") for what in ("item", "user", "context", "candidate")}

    @property
    def predicts(self) -> str | None:
        """The outcome that a score is the chance of. None if scores only rank."""
        return (self.target or CLICK) if self.labels == "impressions" else None

    @property
    def predicted_behaviors(self) -> tuple[str, ...] | None:
        """Those that the model learned as its label. None for any."""
        if self.target or not self.feedback:
            return (self.target,) if self.target else None
        return tuple(filter(self.history.keeps, self.feedback.clicks))

    def arrived_share(self, outcome: str, ages: ArrayLike) -> np.ndarray:
        """Of the outcomes that showings will have in the end, the share that has come after `ages` ms."""
        return self.delays.get(outcome, Delays()).arrived_share(ages)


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
    features: dict[str, list[str]] = {}
    signals: list[list[float]] | None = None  # [C, signals], in place of those that would be measured
    scores: list[float] = []
    goals: dict[str, list[float]] = {}

    def given_signals(self) -> np.ndarray | None:
        return None if self.signals is None else np.array(self.signals, np.float32)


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
    checksums: dict[str, str] = Field({}, min_length=1)  # filled in by `seal`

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


def seal(path: Path, manifest: Manifest) -> None:
    """Complete a folder of files as a bundle."""
    manifest.checksums = {file.name: _checksum(file) for file in sorted(path.iterdir())}
    (path / MANIFEST).write_text(manifest.model_dump_json(), encoding="utf-8")
    for file in path.iterdir():
        file.chmod(0o444)  # a server has these mapped: a write would change its scores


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
