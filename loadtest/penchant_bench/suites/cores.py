"""What a second core gives to many small requests and to one large one, and what it costs in memory."""

import sys
from pathlib import Path

from penchant import Model
from penchant.reports.report import Row, Section, Table
from penchant.reports.timing import interleave, pinned
from penchant_bench.fixtures import Fixtures, scoring
from penchant_bench.processes import MEGABYTE, Server
from penchant_bench.rates import asking, compare_rates
from penchant_bench.workloads import draw_requests

CONNECTIONS = 16  # enough that each worker gets some
ONE = "one core"


def run(fixtures: Fixtures) -> Section:
    cores = fixtures.cores[-2:]
    shared = "The load generator and Redis share the two cores." if len(fixtures.cores) == 2 else ""
    note = shared if len(cores) == 2 else "Only one core was allowed, so no gain is possible."
    return Section("Two cores", [_many_requests(fixtures, cores, note), _one_request(fixtures, cores)])


def _many_requests(fixtures: Fixtures, cores: list[int], note: str) -> Table:
    bundle = fixtures.reference_bundle
    with (
        fixtures.as_client(),
        fixtures.serve(bundle) as single,
        fixtures.serve(bundle, cores=cores, threads=2) as threads,
        fixtures.serve(bundle, cores=cores, workers=2) as workers,
    ):
        servers = {ONE: single, "two cores, --threads 2": threads, "two cores, --workers 2": workers}
        targets = {name: asking(server, fixtures.workloads["reference"]) for name, server in servers.items()}
        rates = compare_rates(targets, fixtures.seconds(5), CONNECTIONS)
        rows: list[Row] = [
            {"server": name}
            | rates[name].cells()
            | {"x one core": rates[name].per_second / rates[ONE].per_second}
            | _memory(server, bundle)
            for name, server in servers.items()
        ]
    note = f"Unshared memory is summed over the processes, and would hold any copy of a table. {note}"
    return Table(f"/v1/score on the reference workload, over {CONNECTIONS} connections", rows, note.strip())


def _memory(server: Server, bundle: Path) -> Row:
    """Processes share a file's pages. Only anonymous pages, which no file backs, are each one's own."""
    if sys.platform != "linux":
        return {}
    maps = [mapped for member in server.process.family() for mapped in member.memory_maps()]
    tables = [
        [mapped for mapped in maps if mapped.path == str(table)] for table in bundle.resolve().glob("*.npy")
    ]
    shared = sum(max((mapped.rss - mapped.anonymous for mapped in table), default=0) for table in tables)
    return {
        "tables on disk MB": sum(table.stat().st_size for table in bundle.glob("*.npy")) / MEGABYTE,
        "mapped once MB": shared / MEGABYTE,
        "unshared MB": sum(mapped.anonymous for mapped in maps) / MEGABYTE,
    }


def _one_request(fixtures: Fixtures, cores: list[int]) -> Table:
    rows: list[Row] = []
    with pinned(cores):
        contenders = {
            name: scoring(Model.load(fixtures.reference_bundle, device="cpu", threads=threads))
            for name, threads in (("one thread", 1), ("two threads", 2))
        }
        for count in (fixtures.reference.candidates, 20 * fixtures.reference.candidates):
            requests = draw_requests(fixtures.items, fixtures.reference._replace(candidates=count), 32)
            timings = interleave(contenders, requests, fixtures.seconds(2), same_scores=True)
            one, two = (timing.milliseconds for timing in timings.values())
            rows.append({"candidates": count, "one thread ms": one, "two threads ms": two, "x": one / two})
    return Table(f"One request through Model.score, with {fixtures.reference.steps} history items", rows)
