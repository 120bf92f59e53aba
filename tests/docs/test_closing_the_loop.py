"""docs/closing-the-loop.md, run as it is written, in a shop whose taste drifts and whose range grows."""

import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from penchant import Client
from penchant.records.feedback import DAY
from support.datasets import write_csv
from support.programs import find_program
from support.servers import Server, environment, eventually
from support.traffic import traffic

PAGE = (Path(__file__).parents[2] / "docs" / "closing-the-loop.md").read_text(encoding="utf-8")
VARIABLES = {"PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]), "no_proxy": "*"}
USERS, CATEGORIES, FIRST_ITEMS, NEW_A_DAY, PAGES_A_DAY, DAYS = 300, 6, 60, 12, 1200, 4


class DriftingShop:
    """Each day brings new items, while older ones fade and some shoppers change their favourite."""

    def __init__(self):
        self.random = np.random.default_rng(0)
        self.favourite = self.random.integers(CATEGORIES, size=USERS)
        self.appeal = self.random.normal(0, 0.7, FIRST_ITEMS)
        self.today = int(time.time() * 1000) - (DAYS + 2) * DAY

    def rates(self, user, items):
        return 1 / (1 + np.exp(3 - 2 * (items % CATEGORIES == self.favourite[user]) - self.appeal[items]))

    def catalogue(self):
        return [(str(item), f"c{item % CATEGORIES}") for item in range(len(self.appeal))]

    def past_clicks(self):
        users, items = self.random.integers([[USERS], [FIRST_ITEMS]], size=(2, 30_000))
        times = self.today - self.random.integers(14 * DAY, size=len(users))
        return np.c_[users, items, times][self.random.random(len(users)) < self.rates(users, items)].tolist()

    def play_a_day(self, client):
        """The site picks a few candidates, and the model orders them."""
        self.appeal = np.r_[self.appeal - 0.2, self.random.normal(0.5, 0.7, NEW_A_DAY)]
        fickle = self.random.random(USERS) < 0.1
        self.favourite[fickle] = self.random.integers(CATEGORIES, size=fickle.sum())
        client.put_items([{"item_id": item, "category": category} for item, category in self.catalogue()])
        for now in range(self.today, self.today + DAY, DAY // PAGES_A_DAY):
            user, candidates = (
                self.random.integers(USERS),
                self.random.choice(len(self.appeal), 12, replace=False),
            )
            shown = np.array(
                client.rank(user, 5, candidates=candidates, timestamp=now, record=True).items, int
            )
            if len(clicked := shown[self.random.random(len(shown)) < self.rates(user, shown)]):
                client.add_events(
                    [{"user_id": user, "item_id": item, "timestamp": now + 9000} for item in clicked]
                )
        self.today += DAY


@pytest.mark.slow
def test_a_shop_goes_from_clicks_alone_to_a_model_that_retrains_itself(tmp_path):
    find_program("curl", "curl")
    blocks = re.findall(r"^```sh\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL)
    prepare, serve, record, train, serve_both, results, nightly = blocks
    shop = DriftingShop()
    write_csv(tmp_path / "events.csv", shop.past_clicks())
    write_csv(tmp_path / "items.csv", shop.catalogue(), ("item_id", "category"))

    def shell(script):
        done = subprocess.run(
            ["sh", "-ec", script], cwd=tmp_path, env=environment(**VARIABLES), capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    def server_of(block):
        command = ("sh", "-c", f'exec {block.strip()} "$@"', "sh")
        return Server(None, tmp_path, command=command, env=VARIABLES, queue_timeout=60)

    def ask(http, _):
        reply = http.post("/v1/score", json={"user_id": "1", "candidates": ["1"], "model": "dien"})
        return reply.status_code, reply.json().get("version")

    shell(prepare)
    with server_of(serve) as server, Client(server.url, timeout=60, retries=0, trust_env=False) as client:
        shop.play_a_day(client)
        shell(train)
    with (
        server_of(serve_both) as server,
        Client(server.url, timeout=60, retries=0, trust_env=False) as client,
    ):
        with traffic(server, ask, callers=1, pause=0.05) as replies:
            for version in range(2, DAYS):
                shop.play_a_day(client)
                shell(nightly)
                eventually(lambda version=version: ask(server.http, 0) == (200, version))
        assert {status for status, _ in replies} == {200}
        last_day = shop.today
        shop.play_a_day(client)
        readout = json.loads(shell(f"penchant results --json --since {last_day}"))
        assert (
            "dien is better than first" in shell(results) and (tmp_path / "report" / "report.html").exists()
        )
        assert shell(record.replace("127.0.0.1:8000", f"127.0.0.1:{server.port}")).endswith('{"accepted":1}')
    models = {model["model"]: model for model in readout["models"]}
    assert models["dien"]["interval"][0] > models["first"]["interval"][1]
    assert models["dien"]["predicted_over_real"] == pytest.approx(1, abs=0.2)
