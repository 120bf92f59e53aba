"""Models in a bucket, against a real S3 server."""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest

from penchant import Model
from penchant.bundles.bundle import MANIFEST
from penchant.bundles.repository import publishing, storage, versions
from penchant.bundles.repository.bucket import COPIES_KEPT
from penchant.errors import BucketRefusal, BundleError
from support.bundles import publish_random
from support.impression_logs import pages, write_log
from support.servers import Server, eventually

ASK = {"user_id": "u1", "candidates": ["i1", "i2"], "history": ["i3"]}


@pytest.fixture(scope="module")
def bundles(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bundles")
    return [publish_random(folder, "fm", seed=seed) for seed in range(2)]


def upload(store, bundle, version, without=None):
    for file in sorted(bundle.iterdir(), key=lambda file: file.name == MANIFEST):
        if file.name != without:
            store.put(f"shop/{version}/{file.name}", file)


def remove(store, version):
    store.delete([each["path"] for each in store.list(f"shop/{version}").collect()])


def scores(path):
    return Model.load(path, engine="onnx").score("u1", ASK["candidates"], history=ASK["history"])


def test_the_test_server_listens_on_loopback_alone(s3_server):
    connections = psutil.Process(s3_server.process.pid).net_connections()
    assert {each.laddr.ip for each in connections} == {"127.0.0.1"}


def test_swaps_pins_half_uploads_and_an_outage(bucket, bundles, s3_server, tmp_path):
    store, url = bucket
    upload(store, bundles[0], 1)
    settings = {"engine": "onnx", "poll_interval": 0.02}
    with Server(url, tmp_path, workers=2, **settings) as server:

        def serves(version):
            asked = {"json": ASK, "headers": {"Connection": "close"}}  # so that both workers answer
            replies = (server.http.post("/v1/score", **asked) for _ in range(10))
            return {reply.raise_for_status().json()["version"] for reply in replies} == {version}

        upload(store, bundles[1], 3, without=MANIFEST)  # a publisher that was killed
        upload(store, bundles[1], 2, without="history.npy")  # a tool that copies in any order
        eventually(lambda: server.metric("penchant_model_rejected", model="shop"))
        assert serves(1) and f"{url}/shop/2 is damaged: history.npy" in server.log
        assert "version 3" not in server.log

        upload(store, bundles[1], 2)
        eventually(lambda: serves(2))
        np.testing.assert_allclose(server.post("/v1/score", **ASK)["scores"], scores(bundles[1]), atol=1e-6)
        store.put("shop/pin", b"1\n")
        eventually(lambda: serves(1))

        s3_server.freeze()
        eventually(lambda: serves(1) and not server.metric("penchant_models_up"))
        with Server(url, tmp_path / "restarted", **settings) as restarted:
            assert restarted.post("/v1/score", **ASK)["version"] == 1  # though it has a copy of 2
            s3_server.thaw()
            store.delete("shop/pin")
            eventually(lambda: restarted.post("/v1/score", **ASK)["version"] == 2)
        eventually(lambda: serves(2) and server.metric("penchant_models_up"))

        remove(store, 2)
        eventually(lambda: serves(1))
        assert "Traceback" not in server.log
    assert not list(tmp_path.glob("cache/**/shop/2"))


def test_train_hold_promote_and_warm_start(bucket, penchant, tmp_path):
    _, url = bucket
    rows = pages(0, 800)
    for name, part in (("first", rows[:3000]), ("cut", rows[:1000]), ("all", rows)):
        write_log(tmp_path / f"{name}.csv", part)
    train = f"train --model lr --epochs 1 --no-signals --out {url} --events "
    made = penchant(train + "first.csv").json
    assert (made["bundle"], made["checkpoint"]) == (f"{url}/lr/1", f"{url}/lr/checkpoints/1.pt")
    held = penchant(train + "cut.csv")
    assert held.code == 3 and held.err.endswith(f"penchant promote {url}/lr/2\n")
    assert Model.load(f"{url}/lr").version == 1
    assert penchant(f"promote {url}/lr/2").json == {"bundle": f"{url}/lr/2"}
    assert "published already" in penchant(f"promote {url}/lr/2").err
    warm = penchant(f"train --from {url}/lr --events all.csv").json
    assert (warm["bundle"], warm["verdict"]["against"]) == (f"{url}/lr/3", 2)
    assert penchant(f"export {warm['checkpoint']} --out models").code == 0
    np.testing.assert_array_equal(scores("models/lr"), scores(f"{url}/lr"))
    assert not list(tmp_path.glob("s3:*"))


def test_runs_that_publish_at_once_get_versions_of_their_own(bucket, bundles):
    folder = publishing.model_folder(Path(bucket[1]), "shop")
    manifest = Model.load(bundles[0], engine="onnx").manifest
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda _: publishing.publish(folder, lambda _: manifest.model_copy(), bool), range(6)))
    assert versions(folder) == [6, 5, 4, 3, 2, 1]


def test_a_local_copy_is_checked_and_old_ones_go(bucket, bundles, tmp_path):
    store, url = bucket
    upload(store, bundles[0], 1)
    scores(f"{url}/shop")
    [table] = tmp_path.glob("cache/**/history.npy")
    table.unlink()
    table.write_bytes(b"rotten")
    np.testing.assert_array_equal(scores(f"{url}/shop"), scores(bundles[0]))
    for version in range(1, COPIES_KEPT + 3):  # version 1 is now another model
        upload(store, bundles[1], version)
        np.testing.assert_array_equal(scores(f"{url}/shop"), scores(bundles[1]))
    assert len(list(tmp_path.glob(f"cache/**/{MANIFEST}"))) == COPIES_KEPT
    with pytest.raises(BundleError, match=f"Name one of {url}/shop"):
        Model.load(url)


def test_a_mistake_is_named_before_any_training(bucket, s3_server, penchant, monkeypatch):
    _, url = bucket
    train = "train --model lr --events absent.csv --out "
    with pytest.raises(BucketRefusal, match="NoSuchBucket"):
        versions(Path("s3://no-such-bucket/models/shop"))
    assert "needs a bucket" in penchant(train + "s3://").err
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "another-made-up-secret")
    done = penchant(train + url)
    assert done.code == 2 and "SignatureDoesNotMatch" in done.err and "made-up" not in done.err
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3_server.url.removeprefix("http://"))
    assert "must be like https://" in penchant(train + url).err


def test_without_the_extra_the_install_line_is_printed(bucket, penchant, monkeypatch):
    storage._bucket.cache_clear()
    monkeypatch.delitem(sys.modules, "penchant.bundles.repository.bucket")
    monkeypatch.setitem(sys.modules, "obstore.exceptions", None)
    done = penchant(f"promote {bucket[1]}/shop/1")
    assert done.code == 2 and "pip install '.[s3]'" in done.err
