"""What one worker holds, and the chores that it does between requests."""

import asyncio
import logging
import math
import os
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from pathlib import Path

from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from penchant.counting.pipeline import Counting
from penchant.errors import StoreUnavailable, UserError
from penchant.serving import metrics
from penchant.serving.model_registry import ModelRegistry
from penchant.serving.outcomes import OutcomeMetrics
from penchant.serving.recorder import Recorder
from penchant.serving.scoring import ScoringPipeline
from penchant.serving.settings import Settings
from penchant.serving.text_embedder import TextEmbedder
from penchant.stores import open_store
from penchant.stores.base import FEEDBACK
from penchant.stores.deletions import Deletions

log = logging.getLogger(__name__)

EXPIRY_INTERVAL = 60.0
EVICTION_INTERVAL = 60.0
FORGETTING_INTERVAL = 3600.0
COUNTING_INTERVAL = 1.0  # a user is counted once for all that they did in this time
FOLLOWING_INTERVAL = 0.25
COUNTING_PATIENCE = 10.0  # seconds at the start. A larger store is counted while the models already serve


class Service(Collector):
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.store = open_store(settings.store, settings.store_options())
        self.counting = Counting(self.store)
        self.registry = ModelRegistry(settings, self.store, self.counting.follower)
        self.counting.owner.listener = OutcomeMetrics(self.registry.serving, self.counting.follower)
        self.recorder = Recorder(self.store, self.counting)
        self.scorer = ScoringPipeline(settings, self.store, self.registry, self.recorder)
        self.embedder = TextEmbedder(self.store, self.registry.serving)
        self.store_up: bool | None = None  # None until it has been asked
        self.draining = False
        self._refused = False  # the last poll failed for the store's settings, not for its absence
        self._must_restore = False
        self._has_set_feedback = False
        self._memory_used: float | None = None
        # It tells a worker that replaces another, which cannot see the loss for itself.
        folder = os.environ.get(metrics.SHARED_FOLDER)
        self._loss_file = Path(folder, "store-emptied") if folder else None

    @property
    def caught_up(self) -> bool:
        return all(loaded.cursor is not None for loaded in self.registry.serving.values())

    async def open(self, *, serving: bool = True) -> None:
        """A command that only reads leaves the store's settings alone, and waits for all to be counted."""
        log.info("using the store %s, namespace %s", self.store.description, self.settings.namespace)
        with suppress(StoreUnavailable):  # the poll reports that
            await self._refuse_eviction()
        await self._follow_catalogue()
        try:
            if self.store_up:
                await self.watch_for_loss()
                if serving:
                    await self._set_feedback()
                else:
                    self.embedder.embed_for_this_run()
                await self.registry.follow_counters()  # first, since a read-only store cannot be counted
                with suppress(TimeoutError):
                    async with asyncio.timeout(COUNTING_PATIENCE if serving else None):
                        await self.counting.catch_up()
                await self.registry.follow_counters()
            if self.store_up and not await self.store.sample_users(1):
                log.warning("the store is empty, so no user has a history. `penchant ingest` loads a log")
        except StoreUnavailable as error:
            log.warning("%s", error)

    def start_chores(self) -> None:
        expiry_interval = min(EXPIRY_INTERVAL, (self.store.options.expire_idle_seconds or math.inf) / 2)
        self._chores = [
            asyncio.create_task(_repeat(self._follow_catalogue, self.settings.poll_interval)),
            asyncio.create_task(_repeat(self.registry.follow_folders, self.settings.poll_interval)),
            asyncio.create_task(_repeat(self.embedder.embed, self.settings.poll_interval)),
            asyncio.create_task(_repeat(metrics.restore_shared_files, self.settings.poll_interval)),
            asyncio.create_task(_repeat(self.watch_for_loss, self.settings.poll_interval)),
            asyncio.create_task(_repeat(self._refuse_eviction, EVICTION_INTERVAL)),
            asyncio.create_task(_repeat(self.store.expire, expiry_interval, at_once=True)),
            asyncio.create_task(_repeat(self._watch_memory, self.settings.poll_interval)),
            asyncio.create_task(_repeat(self._set_feedback, self.settings.poll_interval)),
            asyncio.create_task(_repeat(self.counting.count_own_shares, COUNTING_INTERVAL, at_once=True)),
            asyncio.create_task(_repeat(self.counting.keep_up, COUNTING_INTERVAL)),
            asyncio.create_task(_repeat(self.registry.follow_counters, FOLLOWING_INTERVAL)),
            asyncio.create_task(_repeat(self.counting.follower.forget_idle, FORGETTING_INTERVAL)),
        ]

    async def close(self) -> None:
        for chore in self._chores:
            chore.cancel()
        await asyncio.wait(self._chores)
        await self.counting.close()
        await self.store.close()

    async def _follow_catalogue(self) -> None:
        """The poll doubles as the watch on the store, which is logged only when it changes."""
        try:
            if not self.caught_up:  # Redis may have been down at the start
                await self._refuse_eviction()
            await self.recorder.deletions.follow()
            await self.registry.follow_catalogue()
        except (StoreUnavailable, UserError) as error:
            if self.scorer.admission.reads.loop_is_behind:
                return  # then a timeout says nothing of the store
            if self.store_up is not False or isinstance(error, UserError) != self._refused:
                log.error("%s", error)
            self._refused = isinstance(error, UserError)
            self.store_up = False
        else:
            if self.store_up is False:
                log.info("the store answers again")
            self.store_up = True

    async def _set_feedback(self) -> None:
        """Once, so that two servers whose flags differ do not take turns, and again if the store loses it."""
        if self.store.options.feedback and not (
            self._has_set_feedback and any(await self.store.notes(FEEDBACK))
        ):
            await self.store.set_feedback(await self.store.feedback())
            self._has_set_feedback = True

    async def _watch_memory(self) -> None:
        self._memory_used = await self.store.memory_used()

    async def _refuse_eviction(self) -> None:
        if not self.settings.allow_eviction and (setting := await self.store.eviction_risk()):
            raise UserError(
                f"the Redis at {self.store.description} has {setting}, so it may silently drop histories "
                "and items when it is full. Set maxmemory-policy noeviction, or pass --allow-eviction"
            )

    async def watch_for_loss(self) -> None:
        emptied = await self.store.was_emptied(bool(self._loss_file and self._loss_file.exists()))
        if self._loss_file:
            with suppress(FileNotFoundError):
                self._loss_file.touch() if emptied else self._loss_file.unlink()
        if emptied and not self.scorer.store_emptied:
            self._must_restore = True
            log.error(
                "the store at %s has lost its data: it was flushed, or restarted empty. Replies are marked "
                "as degraded until `penchant ingest` loads a log, or this server restarts",
                self.store.description,
            )
        elif self.scorer.store_emptied and not emptied:
            log.info("the store has been loaded again")
        self.scorer.store_emptied = emptied
        if self._must_restore:
            await self._restore_removals()
            self._must_restore = False

    async def _restore_removals(self) -> None:
        """Or a restart would bring back withdrawn items, and an older backup deleted users."""
        await Deletions(self.store).restore(self.recorder.deletions.all())
        await self.registry.follow_catalogue()  # some may be on sale again by now
        await self.store.put_items(list(self.registry.withdrawals()))

    def collect(self) -> Iterator[GaugeMetricFamily]:
        yield GaugeMetricFamily(
            "penchant_store_up", "1 if the store answered its last poll", bool(self.store_up)
        )
        yield GaugeMetricFamily(
            "penchant_store_emptied",
            "1 from a loss of the store's data until a log is loaded",
            self.scorer.store_emptied,
        )
        yield GaugeMetricFamily(
            "penchant_models_up", "0 while the models' bucket cannot be read", self.registry.models_up
        )
        yield GaugeMetricFamily(
            "penchant_counting_backlog_seconds",
            "The age of the oldest uncounted write",
            self.counting.backlog,
        )
        if self._memory_used is not None:
            yield GaugeMetricFamily(
                "penchant_store_memory_used_ratio", "Of maxmemory, on the fullest Redis", self._memory_used
            )
        info = GaugeMetricFamily(
            "penchant_model_info", "What serves now", labels=["model", "version", "kind", "engine", "device"]
        )
        readable = GaugeMetricFamily(
            "penchant_signals_readable",
            "From 0 to 1: how much of the items' counters a model reads, which fade when traffic stops",
            labels=["model"],
        )
        for name, loaded in self.registry.serving.items():
            model, engine = loaded.model, loaded.model.engine
            info.add_metric([name, str(model.version), model.manifest.kind, engine.name, engine.device], 1)
            if model.signals:
                readable.add_metric([name], model.signals.reader.readable())
        yield from (info, readable)
        rejected = GaugeMetricFamily(
            "penchant_model_rejected",
            "Versions that should serve now but fail their checks",
            labels=["model"],
        )
        for name, versions in self.registry.rejected.items():
            rejected.add_metric([name], len(versions))
        yield rejected
        wait = max(lane.wait for lane in self.scorer.admission.lanes.values())
        yield GaugeMetricFamily("penchant_queue_wait_seconds", "What a request can expect to wait now", wait)


async def _repeat(chore: Callable[[], Awaitable[None]], seconds: float, *, at_once: bool = False) -> None:
    await asyncio.sleep(0 if at_once else seconds)
    while True:
        try:
            await chore()
        except StoreUnavailable as error:
            log.debug("%s must wait: %s", chore.__name__, error)
        except UserError as error:
            log.error("%s", error)
        except Exception:
            log.exception("%s failed, and will be tried again", chore.__name__)
        await asyncio.sleep(seconds)
