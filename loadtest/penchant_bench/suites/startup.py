"""How long commands and servers take to start, and what a server costs at rest."""

import sys
from collections.abc import Callable
from statistics import median
from time import sleep

from penchant_bench.lab import Lab
from penchant_bench.processes import PENCHANT, Command, run_to_end
from penchant_bench.rates import asking, capacity
from penchant_train.report import Row, Section, Table
from penchant_train.timing import interleave

COMMANDS = {"penchant --help": [*PENCHANT, "--help"], "Python alone": [sys.executable, "-c", "pass"]}


def run(lab: Lab) -> Section:
    with lab.as_client():
        return Section("Start-up", [_commands(lab), _servers(lab)])


def _commands(lab: Lab) -> Table:
    def starting(command: Command) -> Callable[[int], float]:
        return lambda _: run_to_end(command, lab.timed_core).seconds

    timings = interleave(
        {name: starting(command) for name, command in COMMANDS.items()}, [0], lab.seconds(1.5)
    )
    rows = [{"command": name, "ms": 1000 * median(timing.results)} for name, timing in timings.items()]
    return Table("Commands", rows)


def _servers(lab: Lab) -> Table:
    kernel_cache = lab.size({"NUMBA_CACHE_DIR": str(lab.new_folder())}, quick={})
    rows: list[Row] = []
    for start, store in (("first", lab.redis), ("later", lab.redis), ("later", lab.sqlite)):
        with lab.serve(lab.reference_bundle, variables=kernel_cache, store=store) as server:
            process, rest = server.process, lab.seconds(3)
            at_start, spent = process.resident_megabytes(), process.cpu_seconds()
            sleep(rest)
            spent = process.cpu_seconds() - spent
            capacity(asking(server, lab.workloads["reference"]), lab.seconds(0.5))
            rows.append(
                {
                    "start": start,
                    "store": store.partition(":")[0],
                    "ready after s": server.ready_seconds,
                    "resident MB": at_start,
                    "after load MB": process.resident_megabytes(),
                    "idle CPU %": 100 * spent / rest,
                }
            )
    note = "A first start compiles the kernel. Later ones find it in Numba's cache."
    return Table("penchant serve with the reference DIEN, on one core", rows, note)
