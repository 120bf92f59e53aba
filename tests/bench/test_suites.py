"""Every suite at its --quick size. They assert on what is measured and compared, never on a time."""

import json
import os
import subprocess
from pathlib import Path

import psutil
import pytest
from typer.testing import CliRunner

from penchant.engines.cpu_kernel import INTEGER_PRODUCTS
from penchant.errors import Unavailable, UserError
from penchant.simulation import Shop
from penchant_bench import cli
from penchant_bench.peers import scoring
from penchant_bench.processes import Process
from penchant_bench.speed import SUITES
from penchant_bench.speed.fixtures import Fixtures
from penchant_bench.speed.run import run_suite
from penchant_bench.speed.suites import request_fields
from support.programs import find_program
from support.servers import PENCHANT, environment, eventually
from support.text_models import write_text_model

# The first column of each table, in order.
EXPECTED = {
    "page": [5, {"penchant train", "penchant ingest"}],
    "fields": [{20}, {20}, 4],
    "writes": [{1, 100}],
    "shapes": [{18}],
    "scan": [{3, 6, 60}],
    "signals": [{"reference", "small"}],
    "http": [{"reference", "small"}],
    "kinds": [{"reference", "small"}],
    "interfaces": [{"reference", "small"}] * 3,
    "catalogue": [9, 3],
    "latency": [{"reference", "small"}],
    "overload": [1, {"200", "503"}],
    "cores": [3, 2],
    "startup": [{"penchant --help", "Python alone"}, {"first", "later", "with 300 live items"}],
    "ingest": [3, 8],
    "impressions": [9],
    "training": [{"rtcn"}],
}
MARKS = {"shapes": (), "scan": (), "http": (), "page": pytest.mark.slow}
EXHAUSTIVE = pytest.mark.slow, pytest.mark.exhaustive


def bench(*arguments):
    return CliRunner().invoke(cli.app, ["bench", "--quick", *map(str, arguments)], catch_exceptions=False)


@pytest.fixture(autouse=True)
def own_signals(monkeypatch):
    monkeypatch.setattr(cli, "_stop_cleanly_on_signals", lambda: None)


@pytest.fixture
def fixtures(monkeypatch):
    """Afterwards no program that it started may be left."""
    folder = str(Path(find_program("redis-server", "redis-server")).parent)
    monkeypatch.setenv("PATH", folder, prepend=os.pathsep)
    monkeypatch.setenv("PENCHANT_STORE", "the user's own, which no benchmark may open")
    before = set(psutil.Process().children())
    with Fixtures(quick=True) as fixtures:
        yield fixtures
    assert set(psutil.Process().children()) <= before
    assert not fixtures.folder.exists()


def test_every_suite_is_tested():
    assert SUITES.keys() == {"engines", "corners", "text", *EXPECTED}


@pytest.mark.parametrize(
    "suite", [pytest.param(name, marks=MARKS.get(name, EXHAUSTIVE)) for name in EXPECTED]
)
def test_a_suite_fills_its_tables(fixtures, suite):
    section = run_suite(suite, fixtures)
    tables = [part for part in section.parts if hasattr(part, "rows")]
    for table, expected in zip(tables, EXPECTED[suite], strict=True):
        firsts = {row[table.columns[0]] for row in table.rows}
        assert (len(firsts) if isinstance(expected, int) else firsts) == expected
        timed = [
            value
            for row in table.rows
            for name, value in row.items()
            if name.endswith(("ms", " s", "/s", "seconds"))
        ]
        assert all(value > 0 for value in timed)
    assert all(part.series for part in section.parts if part not in tables)


def test_the_command_prints_tables_and_writes_a_report(models, tmp_path):
    result = bench("engines", "--models", models, "--out", tmp_path)
    assert result.exit_code == 0
    assert "x hand-split" in result.stdout
    assert "running" not in result.stdout
    own, engines = json.loads((tmp_path / "report.json").read_text())["sections"]
    swept = {row["way"] for row in own["parts"][-1]["rows"]}
    assert swept == {"dien on fused", "dien on onnx", "rtcn on onnx"}
    rows = {row["way"]: row for row in engines["parts"][0]["rows"] if row["workload"] == "reference"}
    fused, hand_split = rows["fused"], rows["hand-split"]
    assert ("fused, fast" in rows) == INTEGER_PRODUCTS
    assert float(rows["hand-split, int8"]["largest error"]) > 1e-5  # so it really was quantised
    assert fused["x hand-split"] == pytest.approx(hand_split["ms"] / fused["ms"])
    assert (tmp_path / "report.html").read_text().count("<svg") == 2 * len(list(tmp_path.glob("*.svg"))) == 10


def test_the_cost_of_being_serial_is_timed_once_and_reads_on_a_phone(tmp_path):
    assert "figures mean nothing" in bench("corners", "--out", tmp_path).stdout
    assert "figures mean nothing</h1>" in (tmp_path / "report.html").read_text()
    [section] = json.loads((tmp_path / "report.json").read_text())["sections"]
    loops, *plots, sweep = section["parts"]
    times = {row["way"]: row["ms"] for row in sweep["rows"] if (row["history"], row["candidates"]) == (6, 40)}
    assert [row["ms"] for row in loops["rows"]] == [times["default DIEN"], times["DIEN"]]
    assert loops["rows"][1]["AUGRU %"] == pytest.approx(100 - 100 * times["DIEN, scan"] / times["DIEN"])
    assert "R-TCN" in section["conclusion"]
    assert all(plot["series"].keys() == {"DIEN", "DIEN, scan", "DIN", "GRU", "R-TCN"} for plot in plots)
    # A phone shows the columns that name a row, and then only the first few.
    assert all(list(table["rows"][0])[table["names"]] == "ms" for table in (loops, sweep))


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_model_with_text_is_timed_beside_one_without(fixtures, tmp_path, monkeypatch):
    write_text_model(tmp_path, Shop().catalogue()["title"].tolist())
    monkeypatch.setitem(request_fields.TRAINING["text"], "text_model", tmp_path)
    plain, text = run_suite("text", fixtures).parts[0].rows
    assert text["x plain"] == pytest.approx(text["requests/s"] / plain["requests/s"])


def test_a_peer_with_other_scores_fails_the_run_and_keeps_the_last_report(tmp_path, monkeypatch):
    score = scoring.Peer.score
    monkeypatch.setattr(scoring.Peer, "score", lambda *given, **named: score(*given, **named) + 1e-4)
    (tmp_path / "report.json").write_text("earlier")
    with pytest.raises(Unavailable, match="hand-split and fused differ"):
        bench("engines", "--out", tmp_path)
    assert (tmp_path / "report.json").read_text() == "earlier"


def test_mistakes_are_named_before_the_long_work(tmp_path, monkeypatch):
    with pytest.raises(UserError, match="no suite 'engine'"):
        bench("engine")
    with pytest.raises(UserError, match="there is no model at"):
        bench("--models", tmp_path, "--out", tmp_path)
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match="another --out"):
        bench("--out", tmp_path / "file")
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UserError, match="Install Redis"):
        bench("http")


@pytest.mark.slow
def test_a_stopped_run_leaves_no_server_and_no_file(tmp_path):
    redis_folder = Path(find_program("redis-server", "redis-server")).parent
    variables = environment(TMPDIR=str(tmp_path), PATH=f"{redis_folder}{os.pathsep}{os.environ['PATH']}")
    command = [*PENCHANT, "bench", "overload", "--quick", "--time-factor=10", f"--out={tmp_path / 'out'}"]
    with subprocess.Popen(command, env=variables) as run:
        children = psutil.Process(run.pid).children
        eventually(
            lambda: any("serve" in child.cmdline() and child.cpu_times().user > 0.2 for child in children()),
            180,
        )
        servers = children()
        run.terminate()
    assert run.returncode == 130
    assert not any(server.is_running() for server in servers)
    assert not list(tmp_path.glob("penchant-*"))


def test_a_program_that_does_not_start_shows_its_output():
    command = ["sh", "-c", "echo no such $0 >&2", "flag"]
    with Process(command, ()) as process, pytest.raises(Unavailable, match="no such flag"):
        process.await_output("ready")
