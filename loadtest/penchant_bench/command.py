"""Running a module of this package as a command, where Penchant need not be installed."""

import sys
from collections.abc import Callable

import typer

from penchant.engines.cuda.driver import why_no_gpu
from penchant.errors import UserError


def run(main: Callable[..., None]) -> None:
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.command()(main)
    try:
        app()
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)


def require(device: str) -> None:
    if device == "cuda" and (cause := why_no_gpu()):
        raise UserError(f"this needs a GPU, and {cause}")
