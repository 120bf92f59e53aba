"""The `penchant` command. Commands import what they need when they run, so that `--help` is instant."""

import sys
from importlib.metadata import entry_points

import typer

from penchant.cli import data, demo, kernels, results, serving
from penchant.errors import Unavailable, UserError, VersionHeld

EXTRA_OF_MODULE = {
    "torch": "train",
    "onnx": "train",
    "scipy": "train",
    "sklearn": "train",
    "filelock": "train",
    "matplotlib": "reports",
    "jinja2": "reports",
    "huggingface_hub": "text",
    "tokenizers": "text",
    "transformers": "text",
    "obstore": "s3",
    "locust": "load",
    "lightgbm": "bench",
    "psutil": "bench",
    "threadpoolctl": "bench",
}


def build_app() -> typer.Typer:
    app = typer.Typer(
        help="Score a user's candidate items with a sequence model, in milliseconds.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    plugins = [entry.load() for entry in entry_points(group="penchant.commands")]
    for commands in (demo.app, serving.app, data.app, results.app, kernels.app, *plugins):
        app.add_typer(commands)
    return app


def main() -> None:
    try:
        build_app()()
    except (UserError, Unavailable, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(1 if isinstance(error, Unavailable) else 2)
    except VersionHeld as held:
        print(held, file=sys.stderr)
        sys.exit(3)
    except ModuleNotFoundError as error:
        extra = EXTRA_OF_MODULE.get((error.name or "").partition(".")[0])
        if extra is None:
            raise
        print(
            f"error: this command needs {error.name}. In a clone of Penchant, run: pip install '.[{extra}]'",
            file=sys.stderr,
        )
        sys.exit(2)
