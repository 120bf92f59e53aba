"""Mixed traffic for a Penchant server, with every reply checked. `penchant load` runs this, and so can you:

    locust -f "$(penchant load --locustfile)" --host http://127.0.0.1:8000

The API key comes from PENCHANT_API_KEY. A locust user is one connection. The made-up users that it asks
about are seeded when a test starts, and removed when it stops.
"""

import logging
import random
import time
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import locust.stats
import orjson
from locust import FastHttpUser, events, task
from locust.exception import StopTest, StopUser
from locust.runners import MasterRunner, WorkerRunner

from penchant.errors import Unavailable, UserError
from penchant_bench.load import population
from penchant_bench.load.api import Api, key_headers
from penchant_bench.load.outcome import OUTCOME_FILE, PLAN_FILE, REPLY_SECONDS, GeneratorUsage, bucket
from penchant_bench.load.profile import Profile
from penchant_bench.load.traffic import PATHS, Traffic

locust.stats.bucket_response_time = bucket  # type: ignore[assignment]
logging.getLogger("httpx").setLevel(logging.WARNING)  # or seeding would log each request


class TrafficSource:
    """What one process's connections share: the traffic, and one schedule of arrivals."""

    current: "TrafficSource | None" = None

    def __init__(self, options: Any) -> None:
        profile = Profile.among(options)
        self.traffic = Traffic(population.Plan(**options.plan), profile)
        self.rate = profile.rate / options.generators
        self.usage = GeneratorUsage()
        self.stopping = False
        self._started = self._due = time.perf_counter()
        self._cpu_at_start = time.process_time()

    def next_due(self) -> float:
        """The schedule never waits for replies, so a stall counts against every request that it holds up."""
        self._due += random.expovariate(self.rate)
        return self._due

    @classmethod
    def finish(cls) -> list[dict[str, Any]]:
        """This process's usage, if it sent anything."""
        if not (generator := cls.current):
            return []
        cls.current = None
        generator.usage.seconds = time.perf_counter() - generator._started
        generator.usage.cpu_seconds = time.process_time() - generator._cpu_at_start
        return [generator.usage.to_plain()]


class Visitor(FastHttpUser):
    network_timeout = connection_timeout = REPLY_SECONDS
    insecure = False

    def on_start(self) -> None:
        self.generator = TrafficSource.current = TrafficSource.current or TrafficSource(
            self.environment.parsed_options
        )
        self.headers = {"Content-Type": "application/json", **key_headers()}
        self.wait()

    def wait_time(self) -> float:
        if not self.generator.rate:
            return 0
        self.due = self.generator.next_due()
        wait = self.due - time.perf_counter()
        self.queued = wait < 0
        return max(0, wait)

    @task
    def visit(self) -> None:
        if self.generator.stopping:
            raise StopUser
        call = self.generator.traffic.next_call()
        body, late = orjson.dumps(call.body).decode(), self._lateness()
        request = self.client.post(
            PATHS[call.kind], body, name=call.name, headers=self.headers, catch_response=True
        )
        with request as response:
            response.request_meta["response_time"] += late
            if not response.status_code:
                return  # there was no reply, and locust reports why
            if fault := self.generator.traffic.fault_in(call, response.status_code, response.content):
                response.failure(fault)

    def _lateness(self) -> float:
        """Milliseconds since this request was due."""
        if not self.generator.rate:
            return 0
        late = 1000 * max(0, time.perf_counter() - self.due)
        if self.queued:
            self.generator.usage.queued += 1
        else:
            self.generator.usage.lateness[bucket(late)] += 1
        return late


class Coordinator:
    """Starts and ends a test, on the master or on a lone process."""

    def __init__(self, environment: Any) -> None:
        self._environment, self._runner = environment, environment.runner
        self._options = environment.parsed_options
        self._distributed = isinstance(self._runner, MasterRunner)
        self._seeded: list[tuple[str, str]] = []
        self._usages: list[dict[str, Any]] = []
        self._halted = 0
        events.test_start.add_listener(self._start)
        events.test_stop.add_listener(self._clean_up)
        events.quit.add_listener(self._clean_up)  # for a test that was stopped while it seeded
        events.quit.add_listener(self._save_outcome)
        if self._distributed:
            events.test_stopping.add_listener(self._halt_workers)
            self._runner.register_message("halted", self._note_halt)

    def _start(self, **_: Any) -> None:
        """Workers get the options with the order to start."""
        self._options.generators = self._runner.worker_count if self._distributed else 1
        try:
            self._options.plan = self._plan()
        except (UserError, Unavailable) as error:
            self._environment.process_exit_code = 2
            raise StopTest(f"error: {error}") from None

    def _plan(self) -> dict[str, Any]:
        if self._options.exchange:
            return orjson.loads(Path(self._options.exchange, PLAN_FILE).read_bytes())
        profile = Profile.among(self._options)
        with Api(self._environment.host or "") as api:
            plan = population.make_plan(api, profile)
            self._seeded.append((api.url, plan.run))
            population.seed(api, plan, profile)
        return asdict(plan)

    def _halt_workers(self, **_: Any) -> None:
        """A master that quits does not wait for them, and a late event would bring a removed user back."""
        self._halted, deadline = 0, time.monotonic() + 2 * REPLY_SECONDS
        self._runner.send_message("halt")
        while self._halted < self._runner.worker_count and time.monotonic() < deadline:
            time.sleep(0.02)

    def _note_halt(self, msg: Any, **_: Any) -> None:
        self._usages += msg.data
        self._halted += 1

    def _clean_up(self, **_: Any) -> None:
        self._usages += TrafficSource.finish()
        for url, run in list(self._seeded):
            with Api(url) as api:
                population.remove(api, run)
            self._seeded.remove((url, run))

    def _save_outcome(self, **_: Any) -> None:
        if self._options.exchange:
            entries, errors = self._runner.stats.entries.values(), self._runner.stats.errors.values()
            outcome = {
                "tallies": [
                    (each.name, list(each.response_times.items()), each.num_failures) for each in entries
                ],
                "faults": [(each.name, each.parse_error(each.error), each.occurrences) for each in errors],
                "usages": self._usages,
            }
            Path(self._options.exchange, OUTCOME_FILE).write_bytes(orjson.dumps(outcome))


@events.test_stopping.add_listener
def _stop_sending(**_: Any) -> None:
    """Locust kills a user that it saw waiting, even if that user has woken and sent a request since."""
    if TrafficSource.current:
        TrafficSource.current.stopping = True


def _halt(environment: Any, **_: Any) -> None:
    environment.runner.stop()
    environment.runner.send_message("halted", TrafficSource.finish())


@events.init.add_listener
def _set_up_process(environment: Any, **_: Any) -> None:
    if isinstance(environment.runner, WorkerRunner):
        environment.runner.register_message("halt", _halt)
    else:
        Coordinator(environment)


@events.init_command_line_parser.add_listener
def _add_options(parser: Any) -> None:
    for setting in fields(Profile):
        parser.add_argument(
            f"--{setting.name}", type=setting.type, default=setting.default, **setting.metadata
        )
    parser.add_argument(
        "--exchange",
        include_in_web_ui=False,
        help="Used by `penchant load`: a folder for the plan and the outcome.",
    )
    parser.set_defaults(stop_timeout=2)  # so that no event is still on its way when the users are removed
