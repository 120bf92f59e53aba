"""`penchant demo`."""

import json
import signal
import sys
import tempfile
from dataclasses import fields
from typing import Annotated, Any

import typer

from penchant.cli.serving import with_settings
from penchant.serving.settings import Settings

app = typer.Typer()

FIXED = ("models", "store", "namespace")
STORE_PATIENCE_SECONDS = 10.0


@app.command()
@with_settings(*(setting.name for setting in fields(Settings) if setting.name not in FIXED))
def demo(
    store: Annotated[
        str | None,
        typer.Option(
            metavar="URL",
            envvar="PENCHANT_STORE",
            show_envvar=False,
            help="Keep the shop here, in the namespace `demo`. Default: a temporary SQLite file.",
        ),
    ] = None,
    **settings: Any,
) -> None:
    """Serve a small made-up shop, with two trained models and the console.

    It takes the flags of `serve`, and PENCHANT_<FLAG> from the environment.
    """
    import asyncio

    from penchant import demo as shop
    from penchant.http.auth import Guard
    from penchant.http.console import DemoSettings
    from penchant.process import server

    _unwind_on_signals()
    with tempfile.TemporaryDirectory(prefix="penchant-demo-") as folder:
        checked = DemoSettings(
            shop.MODELS, store or f"sqlite:///{folder}/demo.db", shop.NAMESPACE, **settings
        )
        has_keys = Guard(checked).has_keys
        user_id = asyncio.run(_stock(checked))
        server.serve(checked, on_ready=lambda url: _invite(url, user_id, has_keys))


def _unwind_on_signals() -> None:
    """Remove the temporary store even if the demo is stopped as it starts, or its terminal is closed."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) is signal.SIG_DFL:  # not under nohup
        signal.signal(signal.SIGHUP, lambda *_: signal.raise_signal(signal.SIGTERM))


async def _stock(settings: Settings) -> str:
    """Store the shoppers' events, and name one of them."""
    from dataclasses import replace

    from penchant import demo as shop
    from penchant.stores import open_store

    events = shop.events()
    options = replace(settings.store_options(), timeout=STORE_PATIENCE_SECONDS)
    async with open_store(settings.store, options) as store:
        await store.add(events)
    return events[0].user_id


def _invite(url: str, user_id: str, has_keys: bool) -> None:
    url = url.replace("//0.0.0.0:", "//127.0.0.1:").replace("//[::]:", "//[::1]:")
    key = ' -H "Authorization: Bearer $KEY"' if has_keys else ""
    body = json.dumps(
        {"user_id": user_id, "candidates": ["everyday-fountain-pen", "vintage-easel", "classic-tent"]}
    )
    print(f"\nOpen the console at {url}/ or paste this line. Ctrl-C stops the demo.\n", file=sys.stderr)
    print(f"curl -s {url}/v1/score{key} -H 'Content-Type: application/json' -d '{body}'", flush=True)
