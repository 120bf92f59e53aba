"""Hot swaps, pins, splits and shadows, on one worker and on two."""

import itertools
import json
import shutil
from collections import Counter
from pathlib import Path

import httpx
import numpy as np
import psutil
import pytest

from penchant import Model
from penchant.serving.settings import Settings
from penchant.serving.traffic_split import TrafficSplit
from support.bundles import publish_random
from support.servers import Server, eventually
from support.traffic import items, traffic

ASK = {"user_id": "u1", "candidates": items(8), "history": items(5, 20)}


@pytest.fixture(scope="module")
def bundles(tmp_path_factory):
    """Three DIENs that score differently. The last takes context."""
    folder = tmp_path_factory.mktemp("bundles")
    return [publish_random(folder, seed=seed, context=seed == 2) for seed in range(3)]


def scores_of(bundle):
    return Model.load(bundle, engine="onnx").score("u1", ASK["candidates"], history=ASK["history"])


def deliver(bundle, target, damage=None):
    draft = shutil.copytree(bundle, target.with_name(".draft"), copy_function=shutil.copyfile)
    if damage:
        damage(draft)
    draft.rename(target)


def truncate(folder):
    (folder / "history.npy").write_bytes((folder / "history.npy").read_bytes()[:-9])


def lose_manifest(folder):
    (folder / "manifest.json").unlink()


def spoil_probes(folder):
    manifest = json.loads((folder / "manifest.json").read_text())
    manifest["blend"]["rows"]["complete"][0][-1] += 1
    (folder / "manifest.json").write_text(json.dumps(manifest))


def wait_for_version(server, version):
    eventually(lambda: server.post("/v1/score", **ASK)["version"] == version)


def test_versions_come_and_go_while_serving(bundles, tmp_path):
    folder = tmp_path / "models" / "shop"
    deliver(bundles[0], folder / "1")
    with Server(folder.parent, tmp_path, engine="onnx", poll_interval=0.05) as server:

        def rejected():
            return server.metric("penchant_model_rejected", model="shop")

        deliver(bundles[1], folder / "2", truncate)
        eventually(rejected)
        assert "rejected shop version 2" in server.log
        assert server.post("/v1/score", **ASK)["version"] == 1
        shutil.copyfile(bundles[1] / "history.npy", folder / "2" / "history.npy")  # the copy completes
        wait_for_version(server, 2)
        np.testing.assert_allclose(
            server.post("/v1/score", **ASK)["scores"], scores_of(bundles[1]), atol=1e-5
        )
        assert (rejected(), server.metric("penchant_model_rejections_total")) == (0, 1)

        context = {"context": {"device": "phone"}}
        assert server.http.post("/v1/score", json=ASK | context).status_code == 422
        deliver(bundles[2], folder / "3")
        wait_for_version(server, 3)
        shutil.rmtree(folder / "3")
        wait_for_version(server, 2)
        server.post("/v1/score", **ASK, **context)  # callers who moved on survive the rollback

        (folder / "pin").write_text("1\n")
        wait_for_version(server, 1)
        assert server.http.get("/v1/models").json()["models"][0]["pinned"]
        (folder / "pin").write_text("one")
        eventually(lambda: "holds no version number" in server.log)
        assert server.post("/v1/score", **ASK)["version"] == 1
        (folder / "pin").unlink()
        wait_for_version(server, 2)

        deliver(bundles[0], folder.with_name("dien") / "1")
        eventually(lambda: server.http.post("/v1/score", json=ASK | {"model": "dien"}).is_success)
        shutil.rmtree(folder)
        assert server.post("/v1/score", **ASK)["model"] == "shop"


def test_a_new_version_knows_the_live_catalogue_before_it_takes_traffic(bundles, tmp_path):
    folder = tmp_path / "models" / "dien"
    deliver(bundles[0], folder / "1")
    ask = {"user_id": "u1", "candidates": ["new-2999"]}
    with Server(folder.parent, tmp_path, engine="onnx", poll_interval=0.05) as server:
        server.post("/v1/items", items=[{"item_id": f"new-{n}", "category": "c1"} for n in range(3000)])
        eventually(lambda: not server.post("/v1/score", **ask)["unknown_items"])
        with traffic(server, lambda client, _: client.post("/v1/score", json=ask).json(), 1) as replies:
            deliver(bundles[1], folder / "2")
            eventually(lambda: replies and replies[-1]["version"] == 2)
        assert not any(reply["unknown_items"] for reply in replies)


@pytest.mark.slow
def test_fifty_swaps_under_traffic_fail_no_request_and_leak_nothing(bundles, tmp_path):
    folder, expected = tmp_path / "models" / "dien", [scores_of(bundle) for bundle in bundles]
    deliver(bundles[1], folder / "1")
    damages, sound, use = itertools.cycle([truncate, lose_manifest, spoil_probes]), {1}, {}

    def send(client, number):
        return client.post("/v1/score", json=ASK | {"candidates": ASK["candidates"] * (1 + number % 2 * 300)})

    with Server(folder.parent, tmp_path, poll_interval=0.05) as server:
        process = psutil.Process(server.process.pid)
        with traffic(server, send, pause=0.02) as replies:
            for version in range(2, 64):
                damaged = version % 5 == 0
                deliver(bundles[version % 3], folder / str(version), next(damages) if damaged else None)
                if damaged:
                    eventually(lambda: server.metric("penchant_model_rejected"))
                else:
                    wait_for_version(server, version)
                    sound.add(version)
                    use[version] = process.memory_info().rss, process.num_fds(), process.num_threads()
        assert server.metric("penchant_model_swaps_total") == 50
        eventually(
            lambda: (
                {Path(m.path).parent for m in process.memory_maps() if ".npy" in m.path} == {folder / "63"}
            )
        )
    assert {reply.status_code for reply in replies} == {200}
    for reply in map(json.loads, (reply.content for reply in replies)):
        assert reply["version"] in sound
        np.testing.assert_allclose(reply["scores"][:8], expected[reply["version"] % 3], atol=1e-5)
    assert np.all(np.subtract(use[63], use[16]) < [15e6, 10, 10]), use


def test_a_split_follows_its_weights_and_widening_it_moves_users_one_way(tmp_path):
    def sides(split):
        choice = TrafficSplit(Settings(tmp_path, split=split), ["dien", "rtcn", "idle"])
        return [choice.model_for(f"u{number}") for number in range(10_000)]

    narrow, wide = sides("dien=9,rtcn=1,idle=0"), sides("rtcn=30, dien=70")
    assert Counter(narrow) == pytest.approx({"dien": 9000, "rtcn": 1000}, abs=100)
    assert Counter(wide) == pytest.approx({"dien": 7000, "rtcn": 3000}, abs=150)
    assert ("rtcn", "dien") not in set(zip(narrow, wide, strict=True))


def test_a_shadow_is_compared_and_never_heard(bundles, tmp_path):
    for name, bundle in (("twin", bundles[0]), ("copy", bundles[0]), ("other", bundles[1])):
        deliver(bundle, tmp_path / "models" / name / "1")
    with Server(tmp_path / "models", tmp_path, engine="onnx", shadow="twin") as server:
        assert "name one of copy, other, twin" in server.http.post("/v1/score", json=ASK).json()["error"]

        def mean(name, model):
            return server.metric(f"{name}_sum", model=model) / server.metric(f"{name}_count", model=model)

        def compared(model):
            assert server.post("/v1/score", **ASK, model=model)["model"] == model
            return server.metric("penchant_shadow_requests_total", model=model, outcome="compared")

        eventually(lambda: compared("copy") and compared("other"))
        assert (mean("penchant_shadow_agreement", "copy"), mean("penchant_shadow_score_gap", "copy")) == (
            1,
            0,
        )
        gap = np.abs(scores_of(bundles[0]) - scores_of(bundles[1])).mean()
        assert mean("penchant_shadow_score_gap", "other") == pytest.approx(gap, abs=1e-5)
        assert mean("penchant_shadow_agreement", "other") < 1
        assert server.metric("penchant_shadow_seconds_count", side="shadow") >= 2
        assert server.metric("penchant_stage_seconds_count", model="twin") == 0


@pytest.fixture(scope="module", params=["sqlite", pytest.param("redis", marks=pytest.mark.slow)])
def pair(request, bundles, tmp_path_factory):
    """A server of two workers, and a client that is connected to each."""
    folder = tmp_path_factory.mktemp("run")
    deliver(bundles[0], folder / "models" / "a" / "1")
    for version in "12":
        deliver(bundles[1], folder / "models" / "b" / version)
    store = request.getfixturevalue("shared_redis").url if request.param == "redis" else None
    settings = {
        "split": "a=1,b=1",
        "pin": "b=1",
        "namespace": "pair",
        "poll_interval": 0.1,
        "keep_alive": 600,
    }
    with Server(folder / "models", folder, store=store, workers=2, engine="onnx", **settings) as server:
        clients = {}

        def reach_a_worker():
            client = server.client(limits=httpx.Limits(keepalive_expiry=None))
            worker = client.get("/healthz").headers["x-request-id"].split("-")[0]
            if clients.setdefault(worker, client) is not client:
                client.close()
            return len(clients) == 2

        eventually(reach_a_worker)
        yield server, list(clients.values())
        for client in clients.values():
            client.close()


def test_an_event_posted_to_one_worker_counts_at_once_on_the_other(pair):
    _, clients = pair
    for number in range(60):
        writer, reader = clients[number % 2], clients[1 - number % 2]
        user = f"shopper-{number // 10}"
        writer.post("/v1/events", json={"events": [{"user_id": user, "item_id": f"i{number}"}]})
        reply = reader.post("/v1/score", json={"user_id": user, "candidates": ["i1"]}).json()
        assert reply["history_length"] == number % 10 + 1


def test_workers_agree_on_the_split_and_their_metrics_add_up(pair):
    server, clients = pair
    before = server.metric("penchant_requests_total", route="/v1/rank")
    first, second = (
        [client.post("/v1/rank", json={"user_id": user}).json()["model"] for user in range(20)]
        for client in clients
    )
    assert first == second
    assert set(first) == {"a", "b"}
    assert server.metric("penchant_requests_total", route="/v1/rank") == before + 40
    assert server.metric("penchant_request_seconds_count", route="/v1/rank") == before + 40


def test_every_worker_follows_new_versions_and_items_but_keeps_to_a_pin(pair, bundles):
    server, clients = pair
    deliver(bundles[1], server.folder / "models" / "a" / "2")
    server.post("/v1/items", items=[{"item_id": "fresh", "category": "c2"}])

    def state(client):
        return [(model["version"], model["items"]) for model in client.get("/v1/models").json()["models"]]

    eventually(lambda: all(state(client) == [(2, 201), (1, 201)] for client in clients))
