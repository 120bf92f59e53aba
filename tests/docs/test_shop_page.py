"""docs/shop.md, run as it is written, against the demo."""

import csv
import json
import os
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

from penchant import demo
from support.programs import find_program
from support.servers import PENCHANT, Server, environment, eventually

PAGE = (Path(__file__).parents[2] / "docs" / "shop.md").read_text(encoding="utf-8")


def test_every_command_does_what_the_page_says(tmp_path):
    find_program("curl", "curl")
    (tmp_path / "models").symlink_to(demo.MODELS)
    variables = {
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        "PENCHANT_STORE": f"sqlite:///{tmp_path}/shop.db",
        "PENCHANT_NAMESPACE": demo.NAMESPACE,
        "no_proxy": "*",
    }
    home, category, revenue, arranged, product, login, retire, mailing = re.findall(
        r"```sh\n(.*?)```", PAGE, re.DOTALL
    )
    with Server(None, tmp_path, command=(*PENCHANT, "demo"), env=variables, poll_interval=0.05) as server:

        def run(script):
            command = ["sh", "-ec", script.replace("127.0.0.1:8000", f"127.0.0.1:{server.port}")]
            return subprocess.check_output(command, cwd=tmp_path, env=environment(**variables), text=True)

        def replies(script):
            return json.loads(f"[{run(script).replace('}{', '},{')}]")

        def item_of(item_id):
            return server.http.get(f"/v1/items/{item_id}").json()

        def category_of(item_id):
            return item_of(item_id)["category"]

        [ranking] = replies(home)
        assert len(ranking["items"]) == 10 and "shortlist" not in ranking
        gear = list(map(item_of, replies(category)[0]["items"]))
        assert len(gear) == 10
        assert all(item["category"] in ("Camping", "Hiking") and float(item["price"]) <= 50 for item in gear)
        [dearest] = replies(revenue)
        assert dearest["values"] == sorted(dearest["values"], reverse=True) != dearest["scores"]
        [page] = replies(arranged)
        assert page["items"][0] == "compact-lantern" and page["explored"] == page["items"][-1:]
        assert max(Counter(map(category_of, page["items"])).values()) == 3
        assert list(map(category_of, replies(product)[0]["items"])) == ["Camping"] * 5
        replies(login)
        assert (
            server.http.get("/v1/users/shopper-02/history").json()["events"][-1]["item_id"] == "vintage-easel"
        )
        item, deleted = replies(retire)
        assert (item["title"], deleted) == ("Classic Tent", {"deleted": "classic-tent"})
        eventually(lambda: "classic-tent" not in server.post("/v1/rank", user_id="new", k=999)["items"])
        assert run(mailing) == "wrote 240 rows for 24 users to mailing.csv\n"
        with (tmp_path / "mailing.csv").open() as file:
            mailed = [row["item_id"] for row in csv.DictReader(file) if row["user_id"] == "shopper-01"]
        asked = {"user_id": "shopper-01", "cap": {"category": 2}, "exclude_seen": False}
        assert mailed == server.post("/v1/rank", **asked)["items"]
