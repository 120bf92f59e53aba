"""A plot of a report, drawn as SVG for a wide page or for a phone. Matplotlib is imported only to draw."""

import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from io import StringIO
from itertools import pairwise
from typing import Any, Literal

from penchant.reports.table import shown

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#882255")  # colour-blind safe
DASHES = ("--", ":", "-.")  # for the grey lines that follow the coloured ones
GREY = "#444444"
MARKERS = "os^Dv<>PX*"


@dataclass
class Plot:
    """`series` maps a label to its (x, y) points. `name` names the saved file.

    For bars, x is a category, and `intervals` may give each category's range. Paths get arrows.
    For dates, x is a time in ISO 8601, and a y of NaN leaves a gap.
    """

    name: str
    title: str
    x_label: str
    y_label: str
    series: Mapping[str, Sequence[tuple[float | str, float]]]
    kind: Literal["lines", "bars", "paths", "dates"] = "lines"
    log_x: bool = False
    log_y: bool = False
    note: str = ""
    intervals: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    reference: float | None = None  # a level line is drawn at this y

    def svg(self, narrow: bool = False) -> str:
        import matplotlib
        from matplotlib.figure import Figure

        # The salt keeps the ids of plots that share a page apart, and the same from run to run.
        style = {"svg.fonttype": "none", "svg.hashsalt": f"{self.name}{narrow}", "text.parse_math": False}
        with matplotlib.rc_context(style):  # type: ignore[arg-type]
            size = (3.5, 4 + 0.2 * len(self.series)) if narrow else (7.6, 4.2)
            figure = Figure(figsize=size, layout="constrained")
            axes = figure.subplots()
            drawn = self._draw_bars(axes, narrow) if self.kind == "bars" else self._draw_lines(axes)
            figure.suptitle(textwrap.fill(self.title, 36 if narrow else 80), x=0.01, ha="left")
            axes.spines[["top", "right"]].set_visible(False)
            axes.set_axisbelow(True)
            if len(drawn) > 1:
                labels = list(self.series)
                place = "outside lower left" if narrow else "outside right center"
                columns = 2 if narrow and max(map(len, labels)) <= 14 else 1
                figure.legend(drawn, labels, loc=place, ncols=columns, frameon=False)  # type: ignore[call-overload]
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
        drawn = []
        for at, points in enumerate(self.series.values()):
            style = line_style(at) | ({"marker": ""} if self.kind == "paths" else {})
            places = [datetime.fromisoformat(str(x)) if self.kind == "dates" else x for x, _ in points]
            drawn += axes.plot(places, [y for _, y in points], markersize=4, **style)
            if self.kind == "paths":
                arrow = {"arrowstyle": "-|>", "color": style["color"], "mutation_scale": 16, "shrinkB": 0}
                for start, end in pairwise(points):
                    axes.annotate("", end, start, arrowprops=arrow)
                if not at:
                    axes.plot(*points[0], "o", color="black")
                    axes.annotate("start", points[0], (6, 6), textcoords="offset points")
        if self.reference is not None:
            axes.axhline(self.reference, color=GREY, linewidth=1, linestyle="--", zorder=1)
        if self.kind == "dates":
            _show_dates(axes)
        return drawn

    def _draw_bars(self, axes: Any, narrow: bool) -> list[Any]:
        """Lying down, so that long names stay readable."""
        categories = list(dict.fromkeys(str(x) for points in self.series.values() for x, _ in points))
        height, drawn = 0.8 / max(len(self.series), 1), []
        for at, points in enumerate(self.series.values()):
            places = [categories.index(str(x)) - 0.4 + (at + 0.5) * height for x, _ in points]
            values = [y for _, y in points]
            drawn.append(axes.barh(places, values, height, color=COLOURS[at % len(COLOURS)], log=self.log_y))
            for place, (category, value) in zip(places, points, strict=True):
                low, high = self.intervals.get(str(category), (value, value))
                axes.hlines(place, low, high, color="black")
                end = max(0, value, high)
                axes.annotate(shown(value), (end, place), (4, 0), textcoords="offset points", va="center")
        if not self.log_y:
            axes.axvline(0, color="black", linewidth=0.8)
        axes.set_yticks(
            range(len(categories)), [textwrap.fill(name, 14 if narrow else 40) for name in categories]
        )
        axes.set(xlabel=self.y_label, ylabel=self.x_label)
        axes.set_xticks([] if self.log_y else [0], [] if self.log_y else ["0"])
        axes.minorticks_off()
        axes.spines["left"].set_visible(self.log_y)
        axes.invert_yaxis()
        return drawn


def line_style(at: int) -> dict[str, str]:
    """No two of the first ten lines share both a colour and a dash."""
    coloured = at < len(COLOURS)
    return {
        "color": COLOURS[at] if coloured else GREY,
        "linestyle": "-" if coloured else DASHES[at % len(DASHES)],
        "marker": MARKERS[at % len(MARKERS)],
    }


def _show_dates(axes: Any) -> None:
    from matplotlib.dates import AutoDateLocator, ConciseDateFormatter

    ticks = AutoDateLocator(UTC, minticks=3, maxticks=7)
    axes.xaxis.set(major_locator=ticks, major_formatter=ConciseDateFormatter(ticks, UTC))
    axes.axhline(0, color="black", linewidth=0.5)  # so that the scale starts there


def _label_minor_ticks(axis: Any) -> Any:
    """An axis of under two decades would otherwise show one number, or none."""

    def label(value: float, _: int) -> str:
        low, high = axis.get_view_interval()
        return f"{value:,g}" if high < 100 * low and f"{value:.0e}"[0] in "25" else ""

    return label
