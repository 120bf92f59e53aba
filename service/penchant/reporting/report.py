"""Findings as tables and plots: printed as text, and saved as JSON and as one self-contained HTML page.

Matplotlib and Jinja are imported only to save, so printing a table needs neither.
"""

import math
import os
import platform
import shlex
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from importlib.metadata import PackageNotFoundError, version
from importlib.resources import files
from io import StringIO
from pathlib import Path
from typing import Any, Literal

import orjson

from penchant.errors import UserError

FORMAT = 1
LIBRARIES = ("penchant", "numpy", "numba", "onnxruntime", "onnxruntime-gpu", "torch")
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555")  # colour-blind safe
MARKERS = "os^Dv<>PX"

Cell = str | int | float | bool | None
Row = dict[str, Any]  # of cells. mypy loses a narrower type when dictionaries are merged


@dataclass
class Table:
    """Each row maps column names to values. Floats are shown to `digits` significant figures."""

    title: str
    rows: Sequence[Mapping[str, Cell]]
    note: str = ""
    digits: int = 3

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(name for row in self.rows for name in row))

    def holds_text(self, column: str) -> bool:
        return any(isinstance(row.get(column), str) for row in self.rows)

    def cells(self) -> list[list[str]]:
        return [[shown(row.get(column), self.digits) for column in self.columns] for row in self.rows]

    def text(self) -> str:
        lines = [self.columns, *self.cells()]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        lines.insert(1, ["-" * width for width in widths])
        align = [str.ljust if self.holds_text(column) else str.rjust for column in self.columns]
        body = [
            "  ".join(pad(cell, width) for pad, cell, width in zip(align, line, widths, strict=True)).rstrip()
            for line in lines
        ]
        return "\n".join(filter(None, [self.title, *body, self.note]))


@dataclass
class Plot:
    """`series` maps a label to its (x, y) points. For bars, x is a category. `name` names the saved file."""

    name: str
    title: str
    x_label: str
    y_label: str
    series: Mapping[str, Sequence[tuple[float | str, float]]]
    kind: Literal["lines", "bars"] = "lines"
    log_x: bool = False
    log_y: bool = False
    note: str = ""

    def svg(self) -> str:
        import matplotlib
        from matplotlib.figure import Figure

        # The salt keeps the ids of plots that share a page apart, and the same from run to run.
        style = {"svg.fonttype": "none", "svg.hashsalt": self.name, "text.parse_math": False}
        with matplotlib.rc_context(style):  # type: ignore[arg-type]
            figure = Figure(figsize=(7.6, 4.2), layout="constrained")
            axes = figure.subplots()
            drawn = self._draw_bars(axes) if self.kind == "bars" else self._draw_lines(axes)
            axes.set_title(self.title, loc="left")
            axes.spines[["top", "right"]].set_visible(False)
            axes.set_axisbelow(True)
            if len(drawn) > 1:
                figure.legend(drawn, list(self.series), loc="outside right center", frameon=False)
            out = StringIO()
            figure.savefig(out, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
        return "<svg" + out.getvalue().partition("<svg")[2]

    def _draw_lines(self, axes: Any) -> list[Any]:
        axes.set(xlabel=self.x_label, ylabel=self.y_label)
        axes.grid(alpha=0.25)
        for logarithmic, set_scale, axis in (
            (self.log_x, axes.set_xscale, axes.xaxis),
            (self.log_y, axes.set_yscale, axes.yaxis),
        ):
            if logarithmic:
                set_scale("log")
                axis.set_major_formatter(lambda value, _: f"{value:,g}")
                axis.set_minor_formatter(_label_minor_ticks(axis))
        return [
            axes.plot(
                [x for x, _ in points],
                [y for _, y in points],
                color=COLOURS[at % len(COLOURS)],
                marker=MARKERS[at % len(MARKERS)],
                markersize=4,
            )[0]
            for at, points in enumerate(self.series.values())
        ]

    def _draw_bars(self, axes: Any) -> list[Any]:
        """Lying down, so that long names stay readable."""
        categories = list(dict.fromkeys(x for points in self.series.values() for x, _ in points))
        height, drawn = 0.8 / max(len(self.series), 1), []
        for at, points in enumerate(self.series.values()):
            places = [categories.index(x) - 0.4 + (at + 0.5) * height for x, _ in points]
            values = [y for _, y in points]
            drawn.append(axes.barh(places, values, height, color=COLOURS[at % len(COLOURS)], log=self.log_y))
            axes.bar_label(drawn[-1], [shown(value) for value in values], padding=3)
        axes.set_yticks(range(len(categories)), map(str, categories))
        axes.set(xlabel=self.y_label, ylabel=self.x_label, xticks=[])
        axes.minorticks_off()
        axes.margins(x=0.12)
        axes.invert_yaxis()
        return drawn


def _label_minor_ticks(axis: Any) -> Any:
    """An axis of under two decades would otherwise show one number, or none."""

    def label(value: float, _: int) -> str:
        low, high = axis.get_view_interval()
        return f"{value:,g}" if high < 100 * low and f"{value:.0e}"[0] in "25" else ""

    return label


@dataclass
class Section:
    title: str
    parts: Sequence[Table | Plot]
    introduction: str = ""

    def text(self) -> str:
        return "\n\n".join(part.text() for part in self.parts if isinstance(part, Table))


def hardware() -> dict[str, str]:
    """What a reader needs to know before comparing figures."""
    cpu = {}
    with suppress(FileNotFoundError):
        first_core = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
        pairs = (line.partition(":") for line in first_core.splitlines())
        cpu = {name.strip(): value.strip() for name, _, value in pairs}
    flags = cpu.get("flags", "").split()
    libraries = [f"Python {platform.python_version()}"]
    for library in LIBRARIES:
        with suppress(PackageNotFoundError):
            libraries.append(f"{library} {version(library)}")
    return {
        "CPU": cpu.get("model name") or platform.processor() or platform.machine(),
        "Vectors": "AVX-512" if "avx512f" in flags else "AVX2" if "avx2" in flags else platform.machine(),
        "Cores": str(os.cpu_count()),
        "System": platform.system(),
        "Software": ", ".join(libraries),
    }


@dataclass
class Report:
    title: str
    sections: list[Section] = field(default_factory=list)
    command: str = field(default_factory=lambda: shlex.join(["penchant", *sys.argv[1:]]))
    hardware: dict[str, str] = field(default_factory=hardware)
    date: str = field(default_factory=lambda: f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC")

    def json(self) -> bytes:
        options = orjson.OPT_INDENT_2 | orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_APPEND_NEWLINE
        return orjson.dumps({"format": FORMAT, **asdict(self)}, option=options)

    def save(self, folder: Path) -> Path:
        """Write report.html, report.json and each plot as `<name>.svg`. Returns the page."""
        from jinja2 import Environment

        parts = (part for section in self.sections for part in section.parts)
        plots = {part.name: part.svg() for part in parts if isinstance(part, Plot)}
        template = files(__package__).joinpath("report.html.jinja").read_text(encoding="utf-8")
        templates = Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
        page = templates.from_string(template).render(report=self, plots=plots)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            (folder / "report.json").write_bytes(self.json())
            (folder / "report.html").write_text(page, encoding="utf-8")
            for name, svg in plots.items():
                (folder / f"{name}.svg").write_text(svg, encoding="utf-8")
        except OSError as error:
            raise UserError(f"cannot write to {folder}: {error.strerror}. Choose another --out") from error
        return folder / "report.html"


def shown(value: Cell, digits: int = 3) -> str:
    if value is None:
        return "-"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, str):
        return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in value)
    if isinstance(value, int) or value == 0 or not math.isfinite(value):
        return f"{value:,.0f}"
    return f"{value:,.{max(0, digits - 1 - math.floor(math.log10(abs(value))))}f}"
