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
from pathlib import Path

from penchant.errors import Unavailable, UserError
from penchant.process.log_format import configure_logging
from penchant.process.worker import run_worker
from penchant.serving import metrics
from penchant.serving.settings import Settings

log = logging.getLogger(__name__)

SPAWN = multiprocessing.get_context("spawn")  # a fork would copy threads' locks and any CUDA context
EXIT_SECONDS = 5
LONGEST_RETRY_SECONDS = 30


def supervise(settings: Settings, listener: socket.socket, on_ready: Callable[[], None]) -> None:
    workers: list[BaseProcess] = []

    def start(count: int) -> None:
        Path(folder).mkdir(0o700, exist_ok=True)  # a cleaner of temporary files may have removed it
        pipes = [SPAWN.Pipe(duplex=False) for _ in range(count)]
        for _, report in pipes:
            with report:
                process = SPAWN.Process(target=_work, args=(settings, listener, report))
                process.start()
                workers.append(process)
        problems = [_await_start(outcome) for outcome, _ in pipes]
        for worker, problem in zip(workers[len(workers) - count :], problems, strict=True):
            if problem:
                worker.kill()
                workers.remove(worker)
        if problem := next(filter(None, problems), None):
            raise problem

    def replace_the_dead() -> None:
        """A replacement that cannot start is tried again, for as long as another worker serves."""
        pause = None
        while True:
            wait([worker.sentinel for worker in workers], pause)
            for dead in [worker for worker in workers if not worker.is_alive()]:
                log.error("worker %d ended with code %d, and is being replaced", dead.pid, dead.exitcode)
                workers.remove(dead)
            try:
                start(settings.workers - len(workers))
                pause = None
            except (UserError, Unavailable, OSError) as error:
                if not workers:
                    raise
                pause = min(2 * pause, LONGEST_RETRY_SECONDS) if pause else 1
                log.error("a new worker could not start, and is tried again in %d s: %s", pause, error)

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with tempfile.TemporaryDirectory(prefix="penchant-metrics-") as folder, suppress(KeyboardInterrupt):
        os.environ[metrics.SHARED_FOLDER] = folder
        try:
            start(settings.workers)
            on_ready()
            replace_the_dead()
        finally:
            listener.close()
            _stop(workers, settings.shutdown_delay + settings.shutdown_timeout + EXIT_SECONDS)


def _work(settings: Settings, listener: socket.socket, report: Connection) -> None:
    configure_logging(settings.log_format, settings.log_level)
    with suppress(BrokenPipeError):  # the supervisor is stopping already
        try:
            run_worker(settings, listener, lambda: report.send(None))
        except UserError as error:
            report.send(UserError(str(error)))


def _await_start(outcome: Connection) -> Exception | None:
    try:
        with outcome:
            return outcome.recv()
    except EOFError:
        return Unavailable("a worker died as it started. It may be out of memory: try fewer --workers")


def _stop(workers: list[BaseProcess], seconds: float) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    for worker in workers:
        worker.terminate()
    for worker in workers:
        worker.join(seconds)
        worker.kill()
        seconds = seconds if worker.exitcode is not None else 0  # the time is up for the rest too
