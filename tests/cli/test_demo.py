import json
import re
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import redis

from penchant import Model, demo
from penchant.simulation import Shop
from penchant_train.demo import build
from support.programs import find_program
from support.servers import PENCHANT, Server, environment, eventually

DOCS = Path(__file__).parents[2] / "docs"
WITHOUT_EXTRAS = (
    "import sys; sys.modules.update(torch=None, redis=None); from penchant.cli import main; main()"
)


def start_demo(folder, program=PENCHANT, env=None, **settings):
    """It runs in `folder`, with its temporary files in `folder/tmp` and its output in `folder/stdout`."""
    (folder / "tmp").mkdir(exist_ok=True)
    command = ("sh", "-c", 'exec "$@" > stdout', "sh", *program, "demo")
    return Server(
        None, folder, command=command, env={"TMPDIR": str(folder / "tmp")} | (env or {}), **settings
    )


def run(command, folder, **variables):
    env = environment(no_proxy="127.0.0.1", **variables)
    result = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    return result.stdout


def paste(line, folder, **variables):
    find_program("curl", "curl")
    return json.loads(run(["sh", "-c", line], folder, **variables))


def printed_line(server):
    return eventually((server.folder / "stdout").read_text)


def examples(page, language, server):
    text = (DOCS / page).read_text().replace("127.0.0.1:8000", f"127.0.0.1:{server.port}")
    return re.findall(f"```{language}\n(.*?)```", text, re.DOTALL)


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    with start_demo(tmp_path_factory.mktemp("demo"), (sys.executable, "-c", WITHOUT_EXTRAS)) as server:
        yield server


def test_it_answers_its_own_curl_line(shop):
    [line] = printed_line(shop).splitlines()
    reply = paste(line, shop.folder)
    assert len(set(reply["scores"])) == 3
    assert (reply["model"], reply["unknown_items"]) == ("dien", [])
    assert reply["history_length"] > 0


@pytest.mark.parametrize(("path", "schema"), [("/v1/score", "ScoreRequest"), ("/v1/rank", "RankRequest")])
def test_the_examples_on_its_docs_page_name_what_it_knows(shop, path, schema):
    [example] = shop.http.get("/openapi.json").json()["components"]["schemas"][schema]["examples"]
    reply = shop.post(path, **example)
    assert reply["history_length"] > 0 and reply["unknown_items"] == []
    assert len(set(reply["scores"])) > 1 and reply["scores"][0] > 0.2  # a good match


def test_the_quickstart_is_true(shop):
    *lines, passed_over = examples("quickstart.md", "sh", shop)
    before, stored, after, scored = (paste(line, shop.folder) for line in lines)

    def best_category(ranking):
        return shop.post("/console/labels", item_ids=ranking["items"])["items"][0]["category"]

    assert stored == {"accepted": 2}
    assert best_category(before) != best_category(after) == "Camping"
    assert (scored["model"], scored["unknown_items"]) == ("rtcn", [])
    assert scored["scores"][0] > scored["scores"][1]
    first, second, third = (paste(passed_over, shop.folder)["scores"][0] for _ in range(3))
    assert first > second > third


@pytest.mark.parametrize("model", ["dien", "rtcn"])
def test_an_item_that_is_shown_again_and_again_without_a_click_falls(shop, model):
    user, scores = {"dien": "shopper-11", "rtcn": "shopper-12"}[model], []
    [best] = shop.post("/v1/rank", user_id=user, model=model, k=1)["items"]
    for times_shown in range(5):
        reply = shop.post("/v1/score", user_id=user, model=model, candidates=[best], explain=True)
        assert reply["signals"][0].get("pair_shown", 0) == times_shown
        scores.append(reply["scores"][0])
        shop.post("/v1/impressions", impressions=[{"user_id": user, "items": [best]}])
    assert scores == sorted(scores, reverse=True) and scores[-1] < 0.8 * scores[0]
    assert shop.post("/v1/rank", user_id=user, model=model, k=1)["items"] != [best]


def test_signals_are_explained_in_plain_units(shop):
    item, now = "classic-tent", round(time.time())
    pages = [{"user_id": "plain", "items": [item], "timestamp": now - age} for age in (7200, 600)]
    shop.post("/v1/impressions", impressions=pages)
    shop.post("/v1/events", events=[{"user_id": "plain", "item_id": item, "timestamp": now - 590}])
    [signals] = shop.post("/v1/score", user_id="plain", candidates=[item], timestamp=now, explain=True)[
        "signals"
    ]
    counts = {
        "pair_shown": 2,
        "pair_events": 1,
        "pair_targets": 1,
        "user_shown": 2,
        "user_events": 1,
    }
    ages = {"pair_first_shown_seconds": 7200, "pair_last_shown_seconds": 600, "user_last_event_seconds": 590}
    assert {name: signals[name] for name in counts | ages} == counts | ages
    assert signals["pair_shown_1h"] == pytest.approx(0.5**2 + 0.5 ** (1 / 6), abs=1e-3)  # by its half-life
    assert signals["pair_rate"] == pytest.approx((1 + signals["user_rate"]) / 3, abs=1e-3)
    assert signals["pair_events_30d"] == pytest.approx(1, abs=1e-3) and signals["category_share"] == 0.5


def test_the_python_examples_run(shop, tmp_path):
    scripts = examples("quickstart.md", "python", shop) + examples("clients.md", "python", shop)
    # The event that the first example adds ages meanwhile, so the client asks before Triton's and after it.
    scripts.append(
        f'print(Client("{shop.url}").score("shopper-02", ["compact-lantern", "vintage-easel"]).scores)'
    )
    output = run([sys.executable, "-c", "".join(each for each in scripts if "kserve" not in each)], tmp_path)
    before, _, by_triton, after = (re.findall(r"\d\.\d+(?:e-\d+)?", line) for line in output.splitlines())
    assert len(by_triton) == 2
    for score, *bounds in zip(*(map(float, each) for each in (by_triton, before, after)), strict=True):
        assert min(bounds) - 1e-6 <= score <= max(bounds) + 1e-6
    assert (tmp_path / "impressions.csv").exists()


@pytest.mark.parametrize("kind", ["dien", "rtcn"])
def test_the_shipped_models_know_the_shipped_events_and_follow_an_interest(kind):
    model = Model.load(demo.MODELS / kind)
    category = {item: model.catalogue.attributes(item)["category"] for item in model.catalogue.vocabulary.ids}
    assert {event.item_id for event in demo.events()} <= category.keys()
    for interest in set(category.values()):
        own = [item for item in category if category[item] == interest]
        others = [item for item in category if item not in own]
        liked, rest = (model.score("someone-new", items, history=own[:3]) for items in (own[3:], others))
        assert np.median(liked) > np.quantile(rest, 0.75)
        assert liked.max() > rest.max()


def test_the_bundles_are_small():
    assert sum(file.stat().st_size for file in demo.MODELS.rglob("*") if file.is_file()) < 2_000_000


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGHUP])
def test_it_leaves_nothing_behind(tmp_path, stop):
    with start_demo(tmp_path, engine="onnx") as server:
        assert list(tmp_path.glob("tmp/*/demo.db"))
        server.process.send_signal(stop)
        assert server.process.wait(60) == 0
    assert not list(tmp_path.glob("tmp/*")) + list(tmp_path.glob("*.db*"))
    assert "Traceback" not in server.log


def test_a_taken_port_is_explained(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        env = environment(TMPDIR=str(tmp_path))
        result = subprocess.run(
            [*PENCHANT, "demo", f"--port={port}"], env=env, capture_output=True, text=True
        )
    assert (result.returncode, result.stdout) == (2, "")
    assert re.fullmatch(f"error: .* port {port}: Address already in use.*--port.*\n", result.stderr)
    assert not list(tmp_path.iterdir())


def test_in_a_shared_store_it_keeps_to_its_own_namespace(tmp_path, redis_server):
    env = {"PENCHANT_STORE": redis_server.url, "PENCHANT_NAMESPACE": "real", "PENCHANT_API_KEYS": "secret"}
    with start_demo(tmp_path, env=env, engine="onnx") as server:
        line = printed_line(server)
        assert paste(line, tmp_path, KEY="secret")["history_length"] > 0
    assert "secret" not in line
    with redis.Redis.from_url(redis_server.url) as store:
        assert store.keys("*:demo:*shopper-01*")
        assert not store.keys("*:real:*")


@pytest.mark.slow
def test_the_files_can_be_made_again(tmp_path):
    for _ in range(2):
        build(tmp_path, Shop(users=40, items=36), 1000)
    for kind in ("dien", "rtcn"):
        model = Model.load(tmp_path / "models" / kind)
        assert (model.version, model.catalogue.attributes("classic-tent")["title"]) == (1, "Classic Tent")
    assert "shopper-24," in (tmp_path / "events.csv").read_text()
