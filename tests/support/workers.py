"""Serving workers in the test's own process."""

import asyncio
import time
from contextlib import contextmanager

from penchant.records.history import Event
from penchant.serving.request import Caller, ScoringRequest
from penchant.serving.service import Service
from penchant.serving.settings import Settings
from penchant.system.hashing import keys_of


class Worker:
    """A `Service` without its chores, so that a test says when they happen."""

    def __init__(self, runner, models, url, items, **settings):
        self.run, self.items = runner.run, items
        self.service = Service(
            Settings(models, url, default_model="dien", queue_timeout=60, **{"store_timeout": 20} | settings)
        )
        self.run(self.service.open())

    def write(self, row):
        recorder = self.service.recorder
        self.run(
            recorder.add_events([row], []) if isinstance(row, Event) else recorder.add_impressions([row])
        )

    def exchange(self):
        self.run(self.service.recorder.wait_until_counted())

    def signals(self, user_id, items, timestamp):
        return self.answer(user_id, items, explain=True, timestamp=timestamp).signals

    def answer(self, *fields, **more):
        request = ScoringRequest(*fields, **more)
        return self.run(self.service.scorer.answer(request, Caller(time.perf_counter()))).answer

    def records(self, items=None):
        self.exchange()
        return self.service.registry.serving["dien"].model.signals.reader.counters.take(
            keys_of(items or self.items)
        )


@contextmanager
def starting(models, items=()):
    """Gives a function that starts a worker on a store. items: those whose records it tells by default"""
    workers = []
    with asyncio.Runner() as runner:

        def start(url, **settings):
            workers.append(Worker(runner, models, url, items, **settings))
            return workers[-1]

        yield start
        for worker in workers:
            runner.run(worker.service.store.close())
