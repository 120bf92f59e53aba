"""Several workers on one socket: started together, replaced if they die, and stopped together."""

import logging
import multiprocessing
import os
import signal
import socket
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess

from penchant.errors import Unavailable, UserError
from penchant.process.log_format import configure_logging
from penchant.process.worker import Routers, run_worker
from penchant.serving import metrics
from penchant.serving.settings import Settings

log = logging.getLogger(__name__)

SPAWN = multiprocessing.get_context("spawn")  # a fork would copy threads' locks and any CUDA context
EXIT_SECONDS = 5


def supervise(
    settings: Settings, routers: Routers, listener: socket.socket, on_ready: Callable[[], None]
) -> None:
    workers: list[BaseProcess] = []

    def start(count: int) -> None:
        pipes = [SPAWN.Pipe(duplex=False) for _ in range(count)]
        for _, report in pipes:
            with report:
                worker = SPAWN.Process(target=_work, args=(settings, routers, listener, report))
                worker.start()
                workers.append(worker)
        for outcome, _ in pipes:
            _await_start(outcome)

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with tempfile.TemporaryDirectory(prefix="penchant-metrics-") as folder, suppress(KeyboardInterrupt):
        os.environ[metrics.SHARED_FOLDER] = folder
        try:
            start(settings.workers)
            on_ready()
            while wait([worker.sentinel for worker in workers]):
                for dead in [worker for worker in workers if not worker.is_alive()]:
                    log.error("worker %d ended with code %d, and is being replaced", dead.pid, dead.exitcode)
                    workers.remove(dead)
                start(settings.workers - len(workers))
        finally:
            listener.close()
            _stop(workers, settings.shutdown_delay + settings.shutdown_timeout + EXIT_SECONDS)


def _work(settings: Settings, routers: Routers, listener: socket.socket, report: Connection) -> None:
    configure_logging(settings.log_format, settings.log_level)
    with suppress(BrokenPipeError):  # the supervisor is stopping already
        try:
            run_worker(settings, routers, listener, lambda: report.send(None))
        except UserError as error:
            report.send(str(error))


def _await_start(outcome: Connection) -> None:
    try:
        with outcome:
            problem = outcome.recv()
    except EOFError:
        raise Unavailable(
            "a worker died as it started. It may be out of memory: try fewer --workers"
        ) from None
    if problem:
        raise UserError(problem)


def _stop(workers: list[BaseProcess], seconds: float) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    for worker in workers:
        worker.terminate()
    for worker in workers:
        worker.join(seconds)
        worker.kill()
        seconds = seconds if worker.exitcode is not None else 0  # the time is up for the rest too
