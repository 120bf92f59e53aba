"""The models that a process serves, kept in step with their folders and with the store's catalogue."""

import asyncio
import itertools
import logging
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from penchant.bundles.repository import (
    at_hand,
    fetch_version,
    model_names,
    pinned_version,
    versions,
    wanted_versions,
)
from penchant.bundles.repository.layout import address, in_bucket
from penchant.bundles.repository.pruning import mark_in_use
from penchant.bundles.repository.storage import Fingerprint, storage_of
from penchant.catalogue.id_set import IdSet
from penchant.counting.follower import Follower
from penchant.errors import BucketRefusal, BucketUnavailable, BundleError, DeviceFull, UserError
from penchant.records.feedback import FeedbackRule
from penchant.records.history import Item
from penchant.scoring.model import Model
from penchant.scoring.query import Query
from penchant.scoring.rules import Rules
from penchant.serving import metrics
from penchant.serving.settings import Settings
from penchant.stores import Cursor, Store

log = logging.getLogger(__name__)

WARM_UP_CANDIDATES = 256
POLLS_FOR_A_BUCKET = 5  # between looks at it, since each request is paid for


@dataclass
class Loaded:
    model: Model
    fingerprint: Fingerprint | None
    cursor: Cursor | None = None  # how far it has followed the catalogue; None until the store first answers
    rule: FeedbackRule | None = None  # the store's, when it was last compared with the bundle's


class ModelRegistry:
    def __init__(self, settings: Settings, store: Store, follower: Follower) -> None:
        self.serving: dict[str, Loaded] = {}
        self.pinned: set[str] = set()
        self.rejected: dict[str, dict[int, Fingerprint | None]] = {}  # of the versions wanted now
        self.context_names: set[str] = set()  # of every model ever served, so a rollback breaks no caller
        self.feature_names: set[str] = set()  # likewise
        self.models_up = True
        self._polls = itertools.count(1)
        self._settings = settings
        self._store = store
        self._follower = follower
        self._pins = settings.pinned_versions()
        self._withdrawn: set[str] = set()  # items, should the store lose them
        self._deleted = IdSet()  # likewise
        self._successors: dict[str, Loaded] = {}  # sound, but yet to catch up with the catalogue
        self._faults: list[Exception] = []
        self._loader = ThreadPoolExecutor(1, "penchant-loader")  # one thread, so one malloc arena
        self._open()

    def _open(self) -> None:
        folder = at_hand(self._settings.models)
        if folder != self._settings.models:
            log.warning(
                "%s does not answer, so the copies in %s serve", address(self._settings.models), folder
            )
            self.models_up = False
        names = model_names(folder)
        if not names:
            remedy = "`penchant train --out` publishes one"
            if versions(folder):
                parent = (folder if in_bucket(folder) else folder.absolute()).parent
                remedy = f"That is one model's own folder: pass --models {address(parent)}"
            raise UserError(f"there are no models in {address(folder)}. {remedy}")
        for name in names:
            if loaded := self._successor(folder / name, starting=True):
                self._install(name, loaded)
        if not self.serving:
            raise self._faults[0]
        if missing := sorted(self._pins.keys() - self.serving.keys()):
            name = missing[0]
            raise UserError(f"--pin: {address(folder / name)} has no sound version {self._pins[name]}")

    def count_unread(self, behaviors: Iterable[str]) -> int:
        """How many of these events' behaviours no serving model reads."""
        rules = [loaded.model.rule for loaded in self.serving.values()]
        return sum(not any(rule.keeps(behavior) for rule in rules) for behavior in behaviors if behavior)

    async def follow_folders(self) -> None:
        """Swap in the versions that should serve now. A request keeps the one that it began with."""
        if in_bucket(self._settings.models) and next(self._polls) % POLLS_FOR_A_BUCKET:
            return
        await asyncio.get_running_loop().run_in_executor(self._loader, self._find_successors)
        for name, successor in list(self._successors.items()):
            if successor.cursor is None:
                await asyncio.to_thread(successor.model.catalogue.update, self.withdrawals())
            await self._catch_up([successor], successor.cursor)
            self._install(name, self._successors.pop(name))
            metrics.of_model(name).swaps.inc()

    async def follow_counters(self) -> None:
        await self._follower.follow()
        for name, loaded in self.serving.items():
            if loaded.rule != (rule := self._follower.rule):
                loaded.rule, own = rule, loaded.model.manifest.feedback
                if loaded.model.signals:
                    loaded.model.signals.reader.attribution = float(rule.attribution)
                if own and own != rule:
                    remedy = "Give serve the same flags, or train again on a new dump"
                    log.warning("%s was trained with %s, but the store has %s. %s", name, own, rule, remedy)

    async def follow_catalogue(self) -> None:
        """Models that have come equally far share one reading."""
        serving = list(self.serving.values())
        for cursor in {loaded.cursor for loaded in serving}:
            await self._catch_up([loaded for loaded in serving if loaded.cursor == cursor], cursor)

    def withdrawals(self) -> Iterator[Item]:
        yield from (Item(item_id, {}, available=False) for item_id in self._withdrawn.copy())
        yield from map(Item.deletion, self._deleted)

    async def _catch_up(self, models: list[Loaded], cursor: Cursor | None) -> None:
        while True:
            items, cursor = await self._store.changed_items(cursor)
            if not items:
                for loaded in models:
                    loaded.cursor = cursor
                return
            for item in items:
                if item.is_deletion:
                    self._deleted.add(item.item_id)
                    self._withdrawn.discard(item.item_id)
                elif item.available is not None:
                    self._deleted.discard(item.item_id)
                    (self._withdrawn.discard if item.available else self._withdrawn.add)(item.item_id)
            for loaded in models:
                await asyncio.to_thread(loaded.model.catalogue.update, items)

    def _install(self, name: str, loaded: Loaded) -> None:
        model = loaded.model
        model.counters = self._follower.counters
        if model.signals:
            model.signals.reader.counters = self._follower.counters
        self.serving[name] = loaded
        self.context_names |= model.context_names
        self.feature_names |= model.feature_names
        metrics.of_model(name)
        log.info(
            "serving %s version %d on the %s engine (%s)",
            *(name, model.version, model.engine.name, model.engine.device),
            extra={"model": name, "version": model.version},
        )

    def _find_successors(self) -> None:
        models = self._settings.models
        try:
            found = {name: self._successor(models / name) for name in model_names(models)}
        except (BucketUnavailable, BucketRefusal) as error:
            if self.models_up:
                log.error("the current versions serve on, because %s", str(error))
            self.models_up = False
            return
        if not self.models_up:
            log.info("%s answers again", address(models))
        self.models_up = True
        self._successors = {name: loaded for name, loaded in found.items() if loaded}

    def _successor(self, folder: Path, starting: bool = False) -> Loaded | None:
        """The best sound version, unless it serves already. One of mostly deleted items is loaded anew."""
        name = folder.name
        before, chosen = self.rejected.get(name, {}), None
        rejected: dict[int, Fingerprint | None] = {}
        current = self.serving.get(name)
        for version in self._wanted(folder):
            path = folder / str(version)
            fingerprint = storage_of(path).fingerprint(path)
            for known in (current, self._successors.get(name)):
                if known and (known.model.version, known.fingerprint) == (version, fingerprint):
                    chosen = None if known.model.catalogue.is_wasteful else known
            if not chosen and (version not in before or before[version] != fingerprint):
                try:
                    chosen = self._load(name, version, path, fingerprint, starting)
                except DeviceFull as error:  # no fault of the version, so the next look tries it again
                    if starting:
                        raise
                    log.warning("%s version %d must wait: %s", name, version, str(error))
                    chosen = current
                    break
            if chosen:
                break
            rejected[version] = fingerprint
        self.rejected = self.rejected | {name: rejected}  # a new dictionary: another thread reads it
        return None if chosen is current else chosen

    def _wanted(self, folder: Path) -> Iterable[int]:
        name = folder.name
        pin = self._pins[name] if name in self._pins else pinned_version(folder)
        (self.pinned.discard if pin is None else self.pinned.add)(name)
        return wanted_versions(folder, pin)

    def _load(
        self, name: str, version: int, path: Path, fingerprint: Fingerprint | None, starting: bool
    ) -> Loaded | None:
        settings = self._settings
        try:
            model = Model(
                fetch_version(path.parent, version),
                settings.engine,
                settings.device,
                settings.worker_threads(),
                settings.precision,
            )
            model.shortlister.size = settings.shortlist
            items = model.catalogue.vocabulary.ids
            model.answer(
                Query("", items[:WARM_UP_CANDIDATES], items[: model.rule.length], k=1, rules=Rules())
            )
            loaded = Loaded(model, fingerprint)
            mark_in_use(storage_of(path).local(path), loaded)
            return loaded
        except (DeviceFull, BucketUnavailable, BucketRefusal):
            raise
        except Exception as fault:  # whatever a damaged file makes a library raise, the old version serves on
            if starting:
                if isinstance(fault, UserError) and not isinstance(fault, BundleError):
                    raise  # the engine or the device, which no other version would mend
                self._faults.append(BundleError(str(fault)))
            elif storage_of(path).fingerprint(path) != fingerprint:
                return None  # it is being copied or removed at this moment
            log.error(
                "rejected %s version %d: %s",
                name,
                version,
                str(fault),
                extra={"model": name, "version": version},
            )
            metrics.of_model(name).rejections.inc()
            return None
