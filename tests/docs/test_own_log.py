"""docs/your-own-log.md, run as it is written."""

import json
import os
import re
import subprocess
import sys
from datetime import UTC, datetime
from pathlib import Path

import pytest

from penchant.simulation import SPAN, START, Shop
from support.programs import find_program
from support.servers import Server, environment

PAGE = (Path(__file__).parents[2] / "docs" / "your-own-log.md").read_text(encoding="utf-8")


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL)


def write_exports(folder):
    shop = Shop(users=100, items=60)
    views, products = (block.splitlines()[:1] for block in blocks("text"))
    later = views.copy()
    for user, item, time in zip(*shop.events(2400).values(), strict=True):
        (views if time < START + 0.85 * SPAN else later).append(
            f"{1000 + user};A-{item:04};{datetime.fromtimestamp(time // 1000, UTC):%d/%m/%Y %T};view"
        )
    for item, category, title in zip(*shop.catalogue().values(), strict=True):
        products.append(f"A-{item:04};{category};{title};{item * 1.5}")
    for name, lines in (("views.csv", views), ("later.csv", later), ("products.csv", products)):
        (folder / name).write_text("\r\n".join(lines), encoding="utf-8-sig")


@pytest.mark.slow
def test_a_shops_export_ends_in_a_ranking(tmp_path):
    find_program("curl", "curl")
    write_exports(tmp_path)
    *prepare, serve, ask = blocks("sh")
    variables = {
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        "no_proxy": "*",
    }

    def shell(script):
        done = subprocess.run(
            ["sh", "-ec", script], cwd=tmp_path, env=environment(**variables), capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done

    prepared = shell("\n".join(prepare))
    assert "Features: category (item, categorical, 12 values), price (item, numeric)" in prepared.stderr
    assert "the baselines. Against the best" in prepared.stdout and "overlap" not in prepared.stderr
    command = ("sh", "-c", f'exec {serve.strip()} "$@"', "sh")
    with Server(None, tmp_path, command=command, env=variables) as server:
        replies = shell(ask.replace("127.0.0.1:8000", f"127.0.0.1:{server.port}")).stdout
        seen = [event["item_id"] for event in server.http.get("/v1/users/1042/history").json()["events"]]
    accepted, end = json.JSONDecoder().raw_decode(replies)
    ranking = json.loads(replies[end:])
    assert accepted == {"accepted": 1} and seen[-1] == "A-0008"
    assert len(ranking["items"]) == 5 and not set(ranking["items"]) & set(seen)
    assert ranking["history_length"] > 1
