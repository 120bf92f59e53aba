"""Every setting of a server, stated once. `penchant serve` makes a flag and a variable of each.

A plain dataclass, because `penchant --help` imports it and must stay instant.
"""

import math
import os
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, Self

from penchant.errors import UserError
from penchant.records.feedback import changes_to_rule
from penchant.stores import DEFAULT_OPTIONS, DEFAULT_URL, StoreOptions
from penchant.system.cpus import available_cpus


def _setting(default: Any, meaning: str, least: float | None = None, most: float = 1e15) -> Any:
    return field(default=default, metadata={"help": meaning, "least": least, "most": most})


@dataclass(frozen=True)
class Settings:
    models: Path = field(metadata={"help": "The folder of name/version/, or s3://bucket/prefix."})
    store: str = _setting(
        DEFAULT_URL, "redis://, rediss://, redis+sentinel://, redis+cluster:// or sqlite:///."
    )
    namespace: str = _setting(DEFAULT_OPTIONS.namespace, "Keeps data sets apart in one store.")
    host: str = _setting("127.0.0.1", "Beyond loopback it needs keys or --allow-anonymous.")
    port: int = _setting(8000, "0 takes a free one.", 0, 65535)
    workers: int = _setting(1, "Server processes.", 1, 1024)
    threads: int | None = _setting(
        None, "Scoring threads a worker. Default: its share of the cores.", 1, 1024
    )
    device: Literal["auto", "cpu", "cuda"] = _setting("auto", "Where models run.")
    engine: Literal["auto", "fused", "onnx"] = _setting("auto", "What runs them.")
    precision: Literal["exact", "fast"] = _setting(
        "exact", "fast is within 0.002, and quicker where it applies."
    )

    default_model: str = _setting("", "Answers when none is named. Default: the only model, else dien.")
    split: str = _setting("", "Share users among models, as dien=90,rtcn=10.")
    shadow: str = _setting("", "A model that also scores requests, for the metrics alone.")
    pin: str = _setting("", "Hold models at a version, as dien=3,rtcn=7.")
    poll_interval: float = _setting(1.0, "Seconds between looks for new versions and changed items.", 0.01)

    when_store_down: Literal["fail", "degrade"] = _setting("fail", "Answer 503, or score without history.")
    store_timeout: float = _setting(DEFAULT_OPTIONS.timeout, "Seconds for one exchange with Redis.", 0.001)
    allow_eviction: bool = _setting(False, "Serve from a Redis that may evict histories to make room.")
    look_back: int = _setting(DEFAULT_OPTIONS.look_back, "The most events read for one user.", 1)
    keep_events: int | None = _setting(None, "Keep only each user's newest N events.", 1)
    expire_idle_days: float | None = _setting(
        None, "Drop a user after this long with no new event.", 1e-6, 1e6
    )
    keep_impressions_days: float | None = _setting(None, "Drop impressions that are older.", 1e-6, 1e6)
    clicks: str = _setting(
        "", "The behaviours that are clicks. Default: the store's, at first none and click."
    )
    goal_days: float | None = _setting(
        None, "How long after a click another behaviour belongs to it. Default: the store's, at first 7.", 0
    )
    attribution_minutes: float | None = _setting(
        None, "How long after an impression an event is its click. Default: the store's, at first 30.", 0
    )

    max_candidates: int = _setting(10_000, "The most candidates in a request, and items in a ranking.", 1)
    max_events: int = _setting(10_000, "The most events, items or items shown in a request.", 1)
    max_body_bytes: int = _setting(4 * 1024 * 1024, "The largest request body.", 1)
    max_rank_work: int = _setting(20_000_000_000, "The most multiply-adds for ranking a whole catalogue.", 1)
    shortlist: int = _setting(1000, "Items of a large catalogue that are scored in full. 0 is all.", 0)
    queue_timeout: float = _setting(1.0, "The most seconds that a request waits for its turn.", 0.001)
    read_timeout: float = _setting(10.0, "Seconds for a whole request to arrive.", 0.1)
    keep_alive: int = _setting(75, "Seconds that an idle connection stays open.", 1)
    shutdown_delay: float = _setting(1.0, "Seconds of serving, while not ready, after SIGTERM.", 0)
    shutdown_timeout: int = _setting(15, "Seconds that requests in flight then get.", 1, 86400)

    api_keys_file: Path | None = field(default=None, metadata={"help": "Keys that may do anything."})
    scoring_keys_file: Path | None = field(default=None, metadata={"help": "Keys that cannot write."})
    allow_anonymous: bool = _setting(False, "Listen beyond loopback without keys.")
    allowed_hosts: str = _setting("", "Further names by which callers reach this server, with commas.")

    log_format: Literal["auto", "json", "text"] = _setting("auto", "auto is text on a terminal, else JSON.")
    log_level: Literal["debug", "info", "warning", "error"] = _setting("info", "The least level logged.")
    access_log: bool = _setting(False, "Log a line for each request.")

    def __post_init__(self) -> None:
        for setting in fields(self):
            value, least = getattr(self, setting.name), setting.metadata.get("least")
            if least is not None and value is not None and not least <= value <= setting.metadata["most"]:
                bound = f"at most {setting.metadata['most']:g}" if value > least else f"at least {least:g}"
                raise UserError(f"--{setting.name.replace('_', '-')} must be {bound}, not {value}")
        if self.split and self.default_model:
            raise UserError("--split and --default-model both choose the model. Pass one of them")
        self.split_weights()
        self.pinned_versions()
        self.store_options()

    @classmethod
    def from_environment(cls, **given: Any) -> Self:
        """From keywords, and for those left out from PENCHANT_<NAME>. Text is converted as for a flag."""
        from pydantic import TypeAdapter, ValidationError

        for setting in fields(cls):
            text = os.environ.get(f"PENCHANT_{setting.name.upper()}")
            if text and not (setting.name == "port" and is_service_link(text)):
                given.setdefault(setting.name, text)
        if unknown := given.keys() - {setting.name for setting in fields(cls)}:
            raise UserError(f"there is no setting {min(unknown)}. `penchant serve --help` lists them")
        try:
            return TypeAdapter(cls).validate_python(given)
        except ValidationError as error:
            fault = error.errors()[0]
            raise UserError(": ".join([*map(str, fault["loc"]), fault["msg"]])) from None

    def split_weights(self) -> dict[str, float]:
        weights = _pairs("--split", self.split, float, "dien=90,rtcn=10")
        if weights and not (min(weights.values()) >= 0 and 0 < sum(weights.values()) < math.inf):
            raise UserError("--split needs weights of 0 or more, and at least one above 0")
        return weights

    def pinned_versions(self) -> dict[str, int]:
        return _pairs("--pin", self.pin, int, "dien=3")

    def store_options(self) -> StoreOptions:
        idle = self.expire_idle_days and self.expire_idle_days * 86400
        retention = self.keep_events, idle, self.keep_impressions_days
        feedback = changes_to_rule(self.clicks, self.attribution_minutes, self.goal_days)
        return StoreOptions(self.namespace, self.store_timeout, self.look_back, *retention, feedback)

    def worker_threads(self) -> int:
        return self.threads or max(1, available_cpus() // self.workers)


def is_service_link(port: object) -> bool:
    """A Kubernetes Service named penchant sets PENCHANT_PORT=tcp://... in every pod beside it."""
    return str(port).startswith("tcp://")


def listed(text: str) -> list[str]:
    return [part.strip() for part in text.split(",") if part.strip()]


def _pairs(flag: str, text: str, kind: type, example: str) -> dict[str, Any]:
    try:
        return {name.strip(): kind(value) for name, value in (pair.split("=") for pair in listed(text))}
    except ValueError:
        raise UserError(f"write {flag} as {example}, not {text}") from None
