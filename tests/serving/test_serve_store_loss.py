"""A server whose store loses data, may lose it, or disagrees with the bundle."""

import hashlib
import json
import shutil
import subprocess
from pathlib import Path

import pytest

from penchant.records.history import Event
from support.redis_servers import RedisServer
from support.servers import PENCHANT, Server, environment, eventually
from support.stores import BlockingStore

QUICK = {"engine": "onnx", "poll_interval": 0.1, "queue_timeout": 30, "store_timeout": 10}
EVICTING = ("maxmemory 1gb", "maxmemory-policy allkeys-lru")


@pytest.fixture
def models(tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "stored/format-1/deepfm", tmp_path / "models/deepfm")
    return tmp_path / "models"


def rank(server):
    return server.post("/v1/rank", user_id="u", k=1000, exclude_seen=False)


def change(server, item):
    """Post a change, and wait until it serves."""
    later = f"after-{len(rank(server)['items'])}-{item['item_id']}"
    server.post("/v1/items", items=[item, {"item_id": later}])
    eventually(lambda: later in rank(server)["items"])


@pytest.mark.parametrize("fault", ["flush", "restart"])
def test_an_emptied_redis_is_reported_until_a_log_is_loaded(models, tmp_path, fault):
    with (
        RedisServer(tmp_path / "redis", ()) as redis,
        Server(models, tmp_path, store=redis.url, **QUICK) as server,
    ):
        change(server, {"item_id": "i3", "available": False})
        assert "degraded" not in rank(server) and "lost its data" not in server.log
        redis.client.flushall() if fault == "flush" else redis.restart()
        eventually(lambda: server.metric("penchant_store_emptied"))
        assert server.log.count("lost its data") == 1

        server.post("/v1/events", events=[{"user_id": "u", "item_id": "i1"}])
        change(server, {"item_id": "i3", "title": "Only a title"})
        reply = rank(server)
        assert (reply["degraded"], reply["history_length"], "i3" in reply["items"]) == (True, 1, False)
        assert "degraded" not in server.post("/v1/rank", user_id="u", k=1, history=["i1"])
        shutil.copytree(models / "deepfm/1", tmp_path / "2").rename(models / "deepfm/2")
        eventually(lambda: rank(server)["version"] == 2)
        assert "i3" not in rank(server)["items"]

        (log := tmp_path / "log.csv").write_text("user_id,item_id,timestamp\nu,i2,2026-03-01\n")
        subprocess.run([*PENCHANT, "ingest", log, "--store", redis.url], check=True, env=environment())
        eventually(lambda: "degraded" not in rank(server))
        assert server.metric("penchant_store_emptied") == 0


def test_a_redis_that_may_evict_is_refused_unless_that_is_allowed(models, tmp_path):
    with RedisServer(tmp_path / "redis", EVICTING) as redis:
        with pytest.raises(AssertionError, match=r"(?s)exited with 2.*allkeys-lru.*--allow-eviction"):
            Server(models, tmp_path, store=redis.url, **QUICK)
        with Server(models, tmp_path, store=redis.url, allow_eviction=True, **QUICK) as server:
            assert rank(server)["items"]

        redis.kill()
        with Server(models, tmp_path, store=redis.url, **QUICK) as server:
            redis.restart()
            eventually(lambda: "allkeys-lru" in server.log)
            assert server.http.get("/readyz").status_code == 503
            redis.client.config_set("maxmemory-policy", "noeviction")
            eventually(lambda: server.http.get("/readyz").is_success)


def test_a_server_without_an_idle_limit_lifts_earlier_ones(models, tmp_path, redis_url, shared_redis):
    with BlockingStore(redis_url, expire_idle_seconds=3600) as store:
        store.add([Event("u", 1, "i1")])
    with Server(models, tmp_path, store=redis_url, **QUICK):
        eventually(lambda: shared_redis.client.ttl("penchant:v1:default:user:u") == -1, 20)


def test_a_new_title_does_not_bring_back_an_item_that_the_bundle_withdrew(models, tmp_path, store_url):
    bundle = models / "deepfm/1"
    manifest = json.loads((bundle / "manifest.json").read_text())
    for name in ("manifest.json", "unavailable.json"):
        (bundle / name).unlink()
    (bundle / "unavailable.json").write_bytes(b'["i3"]')
    manifest["checksums"]["unavailable.json"] = hashlib.sha256(b'["i3"]').hexdigest()
    (bundle / "manifest.json").write_text(json.dumps(manifest))
    with Server(models, tmp_path, store=store_url, **QUICK) as server:
        change(server, {"item_id": "i3", "title": "Only a title"})
        assert "i3" not in rank(server)["items"]
        change(server, {"item_id": "i3", "available": True})
        assert "i3" in rank(server)["items"]

        server.post("/v1/items", items=[{"item_id": "i3", **{str(n): n for n in range(255)}}])
        refusal = server.http.post("/v1/items", json={"items": [{"item_id": "i3", "one more": 1}]})
        assert refusal.is_client_error and "256 attributes" in refusal.text
