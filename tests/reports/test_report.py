import json
import re
import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import pytest

from penchant.errors import UserError
from penchant.reports.plot import line_style
from penchant.reports.report import Plot, Report, Section, Table
from penchant.reports.table import shown

HOSTILE = "<script>alert('$x^$')</script>"


def test_a_table_lines_up_as_text():
    rows = [{"model": "dien", "ms": 6.4012, "calls": 12_000}, {"model": "r", "ms": 0.25, "kept": True}]
    assert Table("Times", rows, "Medians.").text().splitlines() == [
        "Times",
        "model     ms   calls  kept",
        "-----  -----  ------  ----",
        "dien    6.40  12,000     -",
        "r      0.250       -   yes",
        "Medians.",
    ]


@pytest.mark.parametrize(
    ("value", "text"),
    [(1234.56, "1,235"), (-0.012345, "-0.0123"), (0.0, "0"), (float("nan"), "nan"), ("a\x1b\n", r"a\x1b\n")],
)
def test_values_are_shown_plainly(value, text):
    assert shown(value) == text


def test_a_report_is_one_page_with_its_data_and_plots_beside_it(tmp_path):
    series = {HOSTILE: [(1, 2.0), (10, np.float32(4))], "_other": [(1, 3.0), (10, 30.0)]}
    parts = [
        Table(HOSTILE, [{HOSTILE: HOSTILE, "ms": np.float64(1.5)}], HOSTILE),
        Plot("lines", HOSTILE, "x", "y", series, log_x=True, log_y=True, note=HOSTILE),
        Plot("bars", "Bars", "", "y", {"one": [(HOSTILE, 2.0), ("b", 1.0)]}, kind="bars"),
    ]
    page = (
        Report(HOSTILE, [Section(HOSTILE, parts, HOSTILE, HOSTILE)], HOSTILE)
        .save(tmp_path / "new")
        .read_text()
    )

    assert "<script" not in page
    assert page.count("<svg") == 2 * 2  # each plot wide and narrow
    assert not re.search(r'(src|href)="[^#]', page)
    plot = ElementTree.parse(tmp_path / "new" / "lines.svg").getroot()
    assert {HOSTILE, "_other", "10"} <= set(plot.itertext())
    data = json.loads((tmp_path / "new" / "report.json").read_text())
    assert (data["format"], data["command"]) == (1, HOSTILE)
    assert "Python" in data["hardware"]["Software"]
    table, lines, _ = data["sections"][0]["parts"]
    assert table["rows"] == [{HOSTILE: HOSTILE, "ms": 1.5}]
    assert lines["series"][HOSTILE] == [[1, 2], [10, 4]]


def test_no_two_of_ten_lines_share_a_colour_and_a_dash():
    assert len({(style["color"], style["linestyle"]) for style in map(line_style, range(10))}) == 10


def test_an_unwritable_folder_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match="another --out"):
        Report("Empty").save(tmp_path / "file" / "report")


def test_printing_needs_no_training_library():
    code = "import sys, penchant.reports.report; print({'torch', 'matplotlib', 'jinja2'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
