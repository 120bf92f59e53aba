"""Findings as tables and plots: printed as text, and saved as JSON and as one self-contained HTML page.

Matplotlib and Jinja are imported only to save, so printing needs neither.
"""

import os
import platform
import shlex
import sys
import textwrap
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from importlib.metadata import PackageNotFoundError, version
from importlib.resources import files
from pathlib import Path

import orjson

from penchant.errors import UserError
from penchant.reports.plot import Plot
from penchant.reports.table import Row, Table

__all__ = ["Plot", "Report", "Row", "Section", "Table", "hardware"]

FORMAT = 1
LIBRARIES = ("penchant", "numpy", "numba", "onnxruntime", "onnxruntime-gpu", "torch")


@dataclass
class Section:
    title: str
    parts: Sequence[Table | Plot]
    introduction: str = ""
    conclusion: str = ""  # what the figures say, in words. The page opens with it

    def text(self) -> str:
        tables = [part.text() for part in self.parts if isinstance(part, Table)]
        return "\n\n".join(filter(None, [textwrap.fill(self.conclusion, 100), *tables]))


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
        plots = {part.name: (part.svg(), part.svg(narrow=True)) for part in parts if isinstance(part, Plot)}
        template = files(__package__).joinpath("report.html.jinja").read_text(encoding="utf-8")
        templates = Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
        page = templates.from_string(template).render(report=self, plots=plots)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            (folder / "report.json").write_bytes(self.json())
            (folder / "report.html").write_text(page, encoding="utf-8")
            for name, (svg, _) in plots.items():
                (folder / f"{name}.svg").write_text(svg, encoding="utf-8")
        except OSError as error:
            raise UserError(f"cannot write to {folder}: {error.strerror}. Choose another --out") from error
        return folder / "report.html"
