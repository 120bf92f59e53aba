"""`penchant compile`."""

import os
import platform
import subprocess
import sys
from pathlib import Path
from typing import Annotated

import typer

from penchant.errors import UserError

app = typer.Typer()


@app.command("compile")
def compile_ahead(
    out: Annotated[Path, typer.Option(metavar="FOLDER", envvar="PENCHANT_KERNELS", help="For the kernels.")],
    models: Annotated[
        Path | None, typer.Option(metavar="MODELS", help="Also for these, if their shapes are unusual.")
    ] = None,
) -> None:
    """Compile the CPU kernels ahead. A server with PENCHANT_KERNELS=FOLDER then starts without compiling."""
    from penchant import demo
    from penchant.bundles.repository import model_names, open_version
    from penchant.system.prebuilt import BUILDING, FOLDER, TARGETS

    folders = [demo.MODELS, models] if models else [demo.MODELS]
    if models and not model_names(models):
        raise UserError("--models holds no models. Name the folder of NAME/VERSION/")
    bundles = [open_version(folder / name, str) for folder in folders for name in model_names(folder)]
    out.mkdir(parents=True, exist_ok=True)
    command = [sys.executable, "-m", "penchant.engines.precompile", *bundles]  # one process for each target
    for target in TARGETS if platform.machine() == "x86_64" else [{}]:
        variables = os.environ | target | {FOLDER: str(out), BUILDING: "1"}
        if code := subprocess.run(command, env=variables).returncode:
            raise typer.Exit(code)
