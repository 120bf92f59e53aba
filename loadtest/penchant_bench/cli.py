"""`penchant bench` and `penchant load`. They import what they need when they run."""

import shutil
import signal
import sys
import tempfile
from dataclasses import fields
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer
from typer.core import TyperCommand
from typer.main import get_command

from penchant.cli import options
from penchant.errors import UserError
from penchant_bench.load import LOCUSTFILE
from penchant_bench.load.profile import Profile
from penchant_bench.speed import SUITES, USUAL
from penchant_train.evaluation.cli import Features, Items

if TYPE_CHECKING:
    from penchant.files import Layout

app = typer.Typer()
WITH_OWN_FLAGS = {
    name: typer.Typer(add_completion=False, rich_markup_mode=None) for name in ("clicks", "retraining")
}

SUITE_LIST = "\b\nSuites:\n" + "\n".join(f"  {name:<11} {suite.meaning}" for name, suite in SUITES.items())
Users = Annotated[list[Path] | None, typer.Option(metavar="FILE", help="user_id and attributes.")]
Out = Annotated[Path, typer.Option(metavar="FOLDER", help="For the report, and any model that is trained.")]
TRAFFIC = {setting.name: typer.Option(help=setting.metadata["help"]) for setting in fields(Profile)}


class BenchCommand(TyperCommand):
    """`bench clicks` and `bench retraining` have flags of their own."""

    def make_context(self, info_name: str | None, args: list[str], parent: Any = None, **extra: Any) -> Any:
        if args and args[0] in WITH_OWN_FLAGS:
            command = get_command(WITH_OWN_FLAGS[args[0]])
            return command.make_context(f"{info_name} {args[0]}", args[1:], parent, **extra)
        return super().make_context(info_name, args, parent, **extra)


@app.command(
    cls=BenchCommand,
    epilog=f"{SUITE_LIST}\n\nFor quality on your own log: penchant bench clicks|retraining --help",
)
def bench(
    suites: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[SUITE]...", help=f"Some of those below, or all. Default: {', '.join(USUAL)}."
        ),
    ] = None,
    out: Out = Path("bench-report"),
    models: Annotated[
        Path | None, typer.Option(metavar="FOLDER", exists=True, help="Sweep your own bundles.")
    ] = None,
    events: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="FILE",
            exists=True,
            resolve_path=True,
            help="Your own log, for page or training. Repeat it for more.",
        ),
    ] = None,
    model: Annotated[
        Path | None,
        typer.Option(metavar="BUNDLE", exists=True, help="For page: a model that was trained on --events."),
    ] = None,
    against: Annotated[
        list[Path] | None,
        typer.Option(metavar="PROGRAM", exists=True, help="For writes: another install's penchant command."),
    ] = None,
    device: Annotated[Literal["cpu", "cuda"], typer.Option(help="cuda times the GPU engines.")] = "cpu",
    time_factor: Annotated[
        float, typer.Option(min=0.01, max=10, metavar="X", help="Measure X times as long.")
    ] = 1.0,
    quick: Annotated[
        bool, typer.Option("--quick", help="Tiny sizes, to see that it runs. The figures mean nothing.")
    ] = False,
) -> None:
    """Time Penchant on this machine, beside its peers."""
    added = (
        ["models"] * bool(models) + ["training"] * bool(events and not suites) + ["gpu"] * (device == "cuda")
    )
    names = _chosen(suites or [], added)
    from penchant_bench.speed.fixtures import Fixtures, Given
    from penchant_bench.speed.run import run_suites

    _check_writable(out)
    _stop_cleanly_on_signals()
    given = Given(models, events or (), model, [program.absolute() for program in against or ()])
    run_suites(names, Fixtures(quick, time_factor, given), out)


@WITH_OWN_FLAGS["clicks"].command()
@options.reads_files
@options.takes_feedback
def clicks(
    layout: "Layout",
    feedback: dict[str, Any],
    events: Annotated[
        list[Path],
        typer.Option(metavar="FILE", help="Impressions. Repeat it for earlier clicks and goals' events."),
    ],
    test: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Later impressions. Default: the newest 30% of --events."),
    ] = None,
    validate: Annotated[
        bool,
        typer.Option("--validate", help="For tuning: leave the test out, and judge on the 20% before it."),
    ] = False,
    side: Annotated[Literal["both", "penchant", "lightgbm"], typer.Option(help="Which to run.")] = "both",
    items: Items = None,
    users: Users = None,
    context: Features = None,
    item_feature: Features = None,
    user_feature: Features = None,
    candidate_feature: Features = None,
    goal: Annotated[
        list[str] | None, typer.Option(metavar="BEHAVIOR", help="A further outcome to predict.")
    ] = None,
    text: Annotated[list[str] | None, typer.Option(metavar="COLUMN", help="As in `train`.")] = None,
    text_model: Annotated[str | None, typer.Option(metavar="NAME_OR_FOLDER", help="As in `train`.")] = None,
    kind: Annotated[str, typer.Option(help="The kind of model to train.")] = "dien",
    config: Annotated[Path | None, typer.Option(metavar="RECIPE.toml", help="As in `train`.")] = None,
    model: Annotated[
        Path | None, typer.Option(metavar="BUNDLE", help="A trained model, which then names the columns.")
    ] = None,
    reference: Annotated[
        Path | None,
        typer.Option(metavar="BUNDLE", help="For --callers to compare with. Default: one with no signals."),
    ] = None,
    http: Annotated[bool, typer.Option(help="Replay through a real server too.")] = True,
    wait: Annotated[
        bool,
        typer.Option(help="Wait for each write to be counted. --no-wait uses two servers and late clicks."),
    ] = True,
    callers: Annotated[bool, typer.Option(help="Measure callers who send less than all.")] = False,
    out: Out = Path("bench-report"),
) -> None:
    """Compare Penchant with LightGBM on a log of impressions."""
    from penchant.reports.report import Report
    from penchant_bench.quality.clicks import Contest, run
    from penchant_train.data.loading import Sources

    _check_writable(out)
    _stop_cleanly_on_signals()
    sources = Sources(
        events,
        items,
        users,
        layout,
        context=context or (),
        item_features=item_feature or (),
        user_features=user_feature or (),
        candidate_features=candidate_feature or (),
        goals=goal or (),
        text=text or (),
        text_model=text_model,
        feedback=feedback,
    )
    training = {"model": kind, "config": config, "out": out / "models"}
    section = run(Contest(sources, test, validate, side, training, model, reference, http, wait, callers))
    print(section.text())
    print(f"wrote {Report('Penchant beside LightGBM', [section]).save(out)}", file=sys.stderr)


@WITH_OWN_FLAGS["retraining"].command()
def retraining(
    events: Annotated[Path, typer.Option(metavar="FILE", help="Impressions, as CSV with our column names.")],
    test: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Later impressions, on which to judge warm starts.")
    ] = None,
    items: Items = None,
    users: Users = None,
    context: Features = None,
    item_feature: Features = None,
    user_feature: Features = None,
    retrainings: Annotated[int, typer.Option(min=0, help="How many to put through the gate.")] = 7,
) -> None:
    """Compare a warm start with training afresh, and count what the gate holds back."""
    from penchant.files import Layout
    from penchant_bench.quality.retraining import run
    from penchant_train.data.loading import Sources

    sources = Sources(
        events, items, users, Layout(), None, context or (), item_feature or (), user_feature or ()
    )
    print(run(sources, test, retrainings).text())


def _chosen(named: list[str], added: list[str]) -> list[str]:
    if unknown := [name for name in named if name not in [*SUITES, "all"]]:
        raise UserError(f"there is no suite {unknown[0]!r}. There are: {', '.join(SUITES)}, and all")
    names = list(dict.fromkeys([*added, *(SUITES if "all" in named else named)])) or list(USUAL)
    lacking = [name for name in names if name in SUITES and SUITES[name].needs_redis]
    if lacking and not shutil.which("redis-server"):
        problem = f"redis-server is not on the PATH, and {', '.join(lacking)} cannot run without it"
        if named:
            raise UserError(f"{problem}. Install Redis, or choose other suites")
        print(problem, file=sys.stderr)
        return [name for name in names if name not in lacking]
    return names


def _print_locustfile(asked: bool) -> None:
    if asked:
        print(LOCUSTFILE)
        raise typer.Exit


@app.command()
def load(
    url: Annotated[str, typer.Argument(metavar="URL", help="The server, such as http://127.0.0.1:8000.")],
    seconds: Annotated[
        int, typer.Option(min=1, help="The length of the test, or of each step of a search.")
    ] = 30,
    rate: Annotated[float, TRAFFIC["rate"]] = Profile.rate,
    find_rate: Annotated[
        bool, typer.Option("--find-rate", help="Search for the highest rate that meets --p99.")
    ] = False,
    steps: Annotated[int, typer.Option(min=1, max=20, help="Rates that a search tries.")] = 5,
    p99: Annotated[
        float | None, typer.Option(min=0, metavar="MS", help="The highest p99 for any model.")
    ] = None,
    max_failures: Annotated[float, typer.Option(min=0, max=1, metavar="SHARE", help="Of all requests.")] = 0,
    min_rate: Annotated[float, typer.Option(min=0, help="The fewest successes a second.")] = 0,
    models: Annotated[str, TRAFFIC["models"]] = Profile.models,
    mix: Annotated[str, TRAFFIC["mix"]] = Profile.mix,
    candidates: Annotated[str, TRAFFIC["candidates"]] = Profile.candidates,
    population: Annotated[int, TRAFFIC["population"]] = Profile.population,
    history: Annotated[int, TRAFFIC["history"]] = Profile.history,
    skew: Annotated[float, TRAFFIC["skew"]] = Profile.skew,
    connections: Annotated[
        int | None, typer.Option(min=1, help="Default: 8 a process, or 64 at a fixed rate.")
    ] = None,
    processes: Annotated[int, typer.Option(min=1, help="Generator processes. Each uses one core.")] = 1,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write the results as JSON.")] = None,
    remove: Annotated[
        str | None, typer.Option(metavar="RUN", help="Only remove the users that a killed run left.")
    ] = None,
    locustfile: Annotated[
        bool,
        typer.Option(
            "--locustfile", callback=_print_locustfile, is_eager=True, help="Print its path, and exit."
        ),
    ] = False,
) -> None:
    """Load-test a running server with locust.

    It seeds made-up users, and removes them afterwards. The API key comes from PENCHANT_API_KEY.
    A missed threshold exits 1.
    """
    from penchant_bench.load import api, run, trial
    from penchant_bench.load.population import remove as remove_users
    from penchant_bench.load.thresholds import Thresholds

    if remove is not None:
        with api.Api(url) as server:
            return remove_users(server, remove)
    profile = Profile(models, mix, candidates, population, history, skew, rate)
    if find_rate and (p99 is None or rate):
        raise UserError("--find-rate needs a target such as --p99 50, and no --rate")
    if not find_spec("locust"):  # only looked for: importing it would patch this process
        raise ModuleNotFoundError(name="locust")
    _stop_cleanly_on_signals()
    settings = trial.TrialSettings(seconds, connections, processes)
    thresholds = Thresholds(p99, max_failures, min_rate)
    if not run.load_test(url, profile, settings, thresholds, steps if find_rate else 0, out):
        raise typer.Exit(1)
    return None


def _check_writable(folder: Path) -> None:
    """Before the long work, and without touching an earlier report."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UserError(f"cannot write to {folder}: {error.strerror}. Choose another --out") from error


def _stop_cleanly_on_signals() -> None:
    """As on Ctrl-C, so that servers are ended and made-up users removed."""
    for stop in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(stop, signal.default_int_handler)
