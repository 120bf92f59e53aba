"""`--keep-versions`, for every command that publishes."""

import os
from pathlib import Path
from typing import Annotated

import typer

from penchant.errors import Unavailable, UserError
from penchant.serving.settings import Settings

KeepVersions = Annotated[
    int | None,
    typer.Option(
        metavar="N", min=1, help="Then remove older versions and checkpoints, unless pinned or serving."
    ),
]


def remove_old_versions(bundle: Path, keep: int | None) -> None:
    """A failure is only a warning, since whoever ran the command again would publish again."""
    from penchant.bundles.repository.layout import folder_of
    from penchant.bundles.repository.pruning import prune

    if keep is None:
        return
    folder = folder_of(bundle)
    try:
        pins = Settings(folder.parent, pin=os.environ.get("PENCHANT_PIN", "")).pinned_versions()
        if removed := prune(folder, keep, pins.get(folder.name)):
            typer.echo(f"Removed old versions: {', '.join(map(str, removed))}.", err=True)
    except (UserError, Unavailable, OSError) as error:
        typer.echo(f"warning: cannot remove old versions: {error}", err=True)
