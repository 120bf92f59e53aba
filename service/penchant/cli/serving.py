"""`penchant serve`, `score`, `rank` and `promote`. Their flags are made from the fields of `Settings`."""

import json
from collections.abc import Callable
from dataclasses import MISSING, Field, fields
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any

import typer

from penchant.cli.options import reads_files
from penchant.cli.pruning import KeepVersions, remove_old_versions
from penchant.serving.settings import Settings, is_service_link
from penchant.system.cpus import available_cpus

app = typer.Typer()

SCORE_SETTINGS = (
    "models store namespace threads device engine precision default_model split pin when_store_down "
    "store_timeout look_back clicks attribution_minutes goal_days max_candidates max_body_bytes log_level"
)
RANK_SETTINGS = (
    "models store namespace device engine precision default_model split pin look_back attribution_minutes "
    "clicks goal_days max_candidates max_rank_work shortlist"
)
STORE_PATIENCE_SECONDS = 30.0  # one slow read must not end a long job

Command = Callable[..., None]


def _port(text: str | int) -> int:
    return Settings.port if is_service_link(text) else int(text)


def _flag(setting: Field[Any]) -> Parameter:
    option = typer.Option(
        f"--{setting.name.replace('_', '-')}",
        envvar=f"PENCHANT_{setting.name.upper()}",
        help=setting.metadata["help"],
        show_default=bool(setting.default),
        show_envvar=False,
        parser=_port if setting.name == "port" else None,
        metavar="<int>" if setting.name == "port" else None,
    )
    default = Parameter.empty if setting.default is MISSING else setting.default
    return Parameter(
        setting.name, Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[setting.type, option]
    )


def with_settings(*names: str) -> Callable[[Command], Command]:
    """Give a command's `**settings` a flag for each of these settings, or for all."""

    def declare(command: Command) -> Command:
        own = [each for each in signature(command).parameters.values() if each.kind != Parameter.VAR_KEYWORD]
        parameters = own + [_flag(each) for each in fields(Settings) if not names or each.name in names]
        command.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {each.name: each.annotation for each in parameters}
        return command

    return declare


@app.command()
@with_settings()
def serve(**settings: Any) -> None:
    """Serve a folder of models over HTTP.

    Every flag is also PENCHANT_<FLAG> in the environment. API keys come from PENCHANT_API_KEYS and
    PENCHANT_SCORING_KEYS, or from files.
    """
    checked = Settings(**settings)
    from penchant.process import server

    server.serve(checked)


@app.command()
def promote(
    version: Annotated[Path, typer.Argument(metavar="MODELS/NAME/VERSION")],
    keep_versions: KeepVersions = None,
) -> None:
    """Publish a version that the gate held back."""
    from penchant.bundles.repository import pinned_version, publishing
    from penchant.bundles.repository.layout import PIN_FILE, address

    bundle = publishing.promote(version)
    print(json.dumps({"bundle": address(bundle)}, indent=2))
    if pinned_version(bundle.parent) not in (None, int(bundle.name)):
        typer.echo(f"It serves once you remove {address(bundle.parent / PIN_FILE)}.", err=True)
    remove_old_versions(bundle, keep_versions)


@app.command()
@with_settings(*SCORE_SETTINGS.split())
def score(
    requests: Annotated[typer.FileBinaryRead, typer.Argument(help="JSON Lines, or - for standard input.")],
    **settings: Any,
) -> None:
    """Read one /v1/score body a line, and print one reply a line."""
    checked = Settings(**settings, queue_timeout=3600)  # nobody else is waiting
    from penchant.cli.batch import score_lines

    score_lines(checked, requests)


@app.command()
@reads_files
@with_settings(*RANK_SETTINGS.split())
def rank(
    out: Annotated[Path, typer.Option(metavar="FILE", help="A .csv, .tsv, .jsonl or .parquet file.")],
    layout: Any,
    k: Annotated[int, typer.Option("--k", min=1, help="Items for each user.")] = 10,
    users: Annotated[
        Path | None, typer.Option(metavar="FILE", help="With a user_id column. Default: all in the store.")
    ] = None,
    model: Annotated[str | None, typer.Option(metavar="NAME", help="Default: as the server chooses.")] = None,
    request: Annotated[str, typer.Option(metavar="JSON", help="Further fields of /v1/rank, for all.")] = "{}",
    workers: Annotated[int | None, typer.Option(min=1, help="Processes. Default: one for each core.")] = None,
    **settings: Any,
) -> None:
    """Write each user's best items, as /v1/rank gives them: user_id, rank, item_id and score."""
    patience: dict[str, Any] = {"store_timeout": STORE_PATIENCE_SECONDS, "queue_timeout": 3600}
    checked = Settings(**settings, **patience, workers=workers or available_cpus())
    from penchant.cli.rank_users import rank_users, shared_request

    rank_users(checked, shared_request(request, checked, k=k, model=model), users, layout, out)
