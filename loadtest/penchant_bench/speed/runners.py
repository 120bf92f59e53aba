"""The three ways to time contenders: in the process, over HTTP, and as a command.

Each gives a row for each contender, by name. For each name in `against`, a row says how many times as fast
it is. `labels` are further columns, which come first.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from penchant.reports.report import Row
from penchant.reports.timing import interleave, pinned
from penchant_bench.processes import Command, run_to_end
from penchant_bench.speed.fixtures import Fixtures
from penchant_bench.speed.generator import Target
from penchant_bench.speed.rates import CONNECTIONS, Turn, compare_rates

Contenders = dict[str, Callable[[Any], Any]]


def in_process(
    fixtures: Fixtures,
    contenders: Contenders,
    inputs: Sequence[Any],
    seconds: float,
    against: Collection[str] = (),
    same_scores: bool = False,
    describe: Callable[[list[Any]], Row] = lambda results: {},
    **labels: object,
) -> dict[str, Row]:
    """describe: further cells, from what a contender's calls returned."""
    timings = interleave(contenders, inputs, fixtures.seconds(seconds), same_scores=same_scores)
    cells = {name: {"ms": timing.milliseconds} | describe(timing.results) for name, timing in timings.items()}
    return _rows(cells, lambda row: 1 / row["ms"], against, labels)


def over_http(
    fixtures: Fixtures,
    targets: Mapping[str, Target | Turn],
    seconds_each: float,
    against: Collection[str] = (),
    connections: int = CONNECTIONS,
    **labels: object,
) -> dict[str, Row]:
    with pinned(fixtures.other_core):
        cells = compare_rates(targets, fixtures.seconds(seconds_each), connections)
    return _rows(cells, lambda row: row["requests/s"], against, labels)


def as_commands(
    fixtures: Fixtures, commands: Mapping[str, Command], against: Collection[str] = (), **labels: object
) -> dict[str, Row]:
    """Once each, in order, from the start of the program to its end."""
    with pinned(fixtures.other_core):
        cells = {name: run_to_end(command, fixtures.timed_core) for name, command in commands.items()}
    return _rows(cells, lambda row: 1 / row["seconds"], against, labels)


def _rows(
    cells: dict[str, Row], speed: Callable[[Row], float], against: Collection[str], labels: Row
) -> dict[str, Row]:
    return {
        name: labels
        | {"way": name}
        | row
        | {f"x {peer}": speed(row) / speed(cells[peer]) for peer in against}
        for name, row in cells.items()
    }
