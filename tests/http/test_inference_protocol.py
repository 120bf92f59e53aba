import gzip
import json
import multiprocessing
import random
import struct
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from penchant.http.v2.tensors import FEW_IDS, read_request
from penchant.serving.refusals import Refusal
from penchant.serving.settings import Settings
from penchant.simulation import Shop, write
from support.servers import Server, eventually

KEY = {"Authorization": "Bearer scoring"}
INFER = "/v2/models/dien/infer"
ITEMS = ["i1", "i7", "café/☕", "x" * 128, "i1"]
NUMBERS = [17, -3, 2**63 - 1]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    # Here, because the process that runs Triton's client imports this module and has no use for torch.
    from support.bundles import publish_random

    folder = tmp_path_factory.mktemp("protocol")
    publish_random(folder / "models", context=True)
    keys = {"PENCHANT_API_KEYS": "full", "PENCHANT_SCORING_KEYS": "scoring"}
    with Server(folder / "models", folder, env=keys, max_candidates=50, max_body_bytes=20_000) as server:
        server.http.headers["Authorization"] = "Bearer full"
        server.post(
            "/v1/events", events=[{"user_id": u, "item_id": i} for u in ("u1", 5) for i in ("i3", "i4")]
        )
        server.post("/v1/items", items=[{"item_id": 17, "category": "c1"}])
        server.http.headers.update(KEY)
        yield server


@pytest.fixture(scope="module")
def triton(server):
    """Runs a function with Triton's client in a process of its own, which keeps gevent out of this one."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        yield lambda function, *args, **options: process.submit(
            function, server.port, *args, **options
        ).result()


def triton_infer(port, user_id, item_ids, binary, name_output=False, **options):
    import tritonclient.http as http
    from tritonclient.utils import InferenceServerException

    inputs = []
    for name, ids in (("user_id", [user_id]), ("item_ids", item_ids)):
        datatype, dtype = ("BYTES", object) if isinstance(user_id, str) else ("INT64", np.int64)
        inputs.append(http.InferInput(name, [len(ids)], datatype))
        inputs[-1].set_data_from_numpy(np.array(ids, dtype), binary_data=binary)
    outputs = [http.InferRequestedOutput("scores", binary_data=binary)] if name_output else None
    with http.InferenceServerClient(f"127.0.0.1:{port}") as client:
        try:
            result = client.infer("dien", inputs, outputs=outputs, headers=dict(KEY), **options)
        except InferenceServerException as error:
            return error.status(), error.message()
        return result.as_numpy("scores"), result.get_response()


def triton_ask(port, method, *args):
    import tritonclient.http as http

    with http.InferenceServerClient(f"127.0.0.1:{port}") as client:
        return getattr(client, method)(*args, headers=KEY)


def tensor(name, data, datatype="BYTES", **fields):
    return {"name": name, "shape": [len(data)], "datatype": datatype, "data": data} | fields


USER, CANDIDATES = tensor("user_id", ["u1"]), tensor("item_ids", ITEMS)


def prefixed(*ids):
    return b"".join(struct.pack("<I", len(each)) + each for each in ids)


def binary(raw, count, datatype="BYTES", size=None):
    """A body whose item_ids are `raw`, and its headers."""
    sizes = {"binary_data_size": len(raw) if size is None else size}
    items = {"name": "item_ids", "shape": [count], "datatype": datatype, "parameters": sizes}
    head = json.dumps({"inputs": [USER, items]}).encode()
    return head + raw, {b"inference-header-content-length": b"%d" % len(head)}


def v1_scores(server, user_id="u1", candidates=ITEMS, **more):
    return np.float32(server.post("/v1/score", user_id=user_id, candidates=candidates, **more)["scores"])


@pytest.mark.parametrize("name_output", [False, True])
@pytest.mark.parametrize("as_binary", [True, False])
@pytest.mark.parametrize("item_ids", [ITEMS, []])
def test_tritonclient_gets_the_scores_of_v1(server, triton, item_ids, as_binary, name_output):
    scores, reply = triton(triton_infer, "u1", item_ids, as_binary, name_output, request_id="mine")
    np.testing.assert_array_equal(scores, v1_scores(server, "u1", item_ids), strict=True)
    assert (reply["id"], reply["model_name"], reply["model_version"]) == ("mine", "dien", "1")
    assert reply["parameters"] == {
        "history_length": 2,
        "unknown_items": 2 * bool(item_ids),
        "degraded": False,
    }
    assert ("data" in reply["outputs"][0]) == (name_output and not as_binary)


@pytest.mark.parametrize("as_binary", [True, False])
def test_integers_are_the_ids_with_their_spelling(server, triton, as_binary):
    eventually(lambda: not server.post("/v1/score", user_id=5, candidates=[17])["unknown_items"])
    scores, reply = triton(triton_infer, 5, NUMBERS, as_binary)
    np.testing.assert_array_equal(scores, v1_scores(server, "5", list(map(str, NUMBERS))))
    assert scores[0] != scores[1] == scores[2]
    assert reply["parameters"]["history_length"] == 2


@pytest.mark.parametrize("algorithm", ["gzip", "deflate"])
def test_tritonclient_may_compress_and_send_context(server, triton, algorithm):
    options = {"request_compression_algorithm": algorithm, "response_compression_algorithm": algorithm}
    context = {"context.device": "phone", "context.hour": 9}
    scores, _ = triton(triton_infer, "u1", ITEMS, True, parameters=context, priority=1, **options)
    np.testing.assert_array_equal(scores, v1_scores(server, context={"device": "phone", "hour": 9}))
    assert (scores != v1_scores(server)).all()


def triton_with_feature(port, feature, datatype, binary):
    import tritonclient.http as http

    ids = {"user_id": np.array([1]), "item_ids": np.array([2, 3, 4])}
    inputs = [http.InferInput(name, [len(ids[name])], "INT64").set_data_from_numpy(ids[name]) for name in ids]
    inputs.append(http.InferInput("features.bid", [3], datatype).set_data_from_numpy(feature, binary))
    with http.InferenceServerClient(f"127.0.0.1:{port}") as client:
        result = client.infer("lr", inputs)
    return [result.as_numpy(name).tolist() for name in ("scores", "goals.buy")]


def test_features_are_inputs_and_goals_are_outputs(tmp_path):
    from penchant_train.data.loading import Sources
    from penchant_train.training.pipeline import train

    shop = Shop(users=60, items=40)
    log = shop.pages(1000)
    log["bid"] = 10 * log.pop("click_rate")
    files = [write(tmp_path / "pages.csv", log), write(tmp_path / "buys.csv", shop.purchases(log))]
    train(Sources(files, goals=["buy"], candidate_features=["bid"]), "lr", tmp_path / "models", epochs=1)
    with (
        Server(tmp_path / "models", tmp_path) as server,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process,
    ):
        for datatype, feature, as_binary, bids in (
            ("FP32", np.float32([0.5, 4, np.nan]), True, [0.5, 4, None]),
            ("FP64", np.array([0.5, 4, 1]), False, [0.5, 4, 1]),
            ("INT64", np.array([0, 4, 1]), True, [0, 4, 1]),
            ("BYTES", np.array(["0.5", "4", "1"], object), True, [0.5, 4, 1]),
        ):
            reply = server.post("/v1/score", user_id=1, candidates=[2, 3, 4], features={"bid": bids})
            found = process.submit(triton_with_feature, server.port, feature, datatype, as_binary).result()
            np.testing.assert_allclose(found, [reply["scores"], reply["goals"]["buy"]], rtol=1e-5)
            assert found[0][0] < found[0][1]

        def infer(*inputs, **more):
            body = {"inputs": [USER, tensor("item_ids", ["2"]), *inputs], **more}
            return server.http.post("/v2/models/lr/infer", json=body).json()

        assert [each["name"] for each in infer(outputs=[{"name": "goals.buy"}])["outputs"]] == ["goals.buy"]
        assert "only scores, goals.buy" in infer(outputs=[{"name": "goals.like"}])["error"]
        assert "features.bid" in infer(tensor("features.bid", [1, 2], "FP32"))["error"]
        assert "no such feature" in infer(tensor("features.bad", [1], "FP32"))["error"]
        assert "BYTES or INT64" in infer(tensor("history", [1.0], "FP32"))["error"]
        inputs = server.http.get("/v2/models/lr/config").json()["input"]
        assert (inputs[-1]["name"], inputs[-1]["data_type"]) == ("features.bid", "TYPE_FP32")


def test_tritonclient_reads_health_metadata_and_errors(triton):
    assert triton(triton_ask, "is_server_live")
    assert triton(triton_ask, "is_server_ready")
    assert triton(triton_ask, "is_model_ready", "dien", "1")
    assert not triton(triton_ask, "is_model_ready", "dien", "2")
    assert not triton(triton_ask, "is_model_ready", "other")
    assert "binary_tensor_data" in triton(triton_ask, "get_server_metadata")["extensions"]
    metadata = triton(triton_ask, "get_model_metadata", "dien")
    assert [each["name"] for each in metadata["inputs"] + metadata["outputs"]] == [
        "user_id",
        "item_ids",
        "scores",
    ]
    assert triton(triton_ask, "get_model_config", "dien")["max_batch_size"] == 0
    assert triton(triton_infer, "u1", ITEMS, True, model_version="1")[1]["model_version"] == "1"
    status, message = triton(triton_infer, "u1", ITEMS, True, model_version="2")
    assert status == "404"
    assert "serves version 1" in message


def test_the_forms_that_kserve_uses(server):
    assert server.http.get("/v2/health/live").json() == {"live": True}
    assert server.http.get("/v2/health/ready").json() == {"ready": True}
    assert server.http.get("/v2/models/dien/ready").json() == {"name": "dien", "ready": True}
    reply = server.post(INFER, model_name="dien", inputs=[USER, CANDIDATES])
    assert reply["outputs"][0]["shape"] == [len(ITEMS)]


@pytest.mark.parametrize(
    ("shape", "data"), [([1, 5], ITEMS), ([1, 5], [ITEMS]), ([5, 1], [[i] for i in ITEMS])]
)
def test_a_batch_axis_and_a_given_history(server, shape, data):
    inputs = [tensor("history", ["i9"]), tensor("item_ids", data, shape=shape), USER]
    [output] = server.post(INFER, inputs=inputs)["outputs"]
    np.testing.assert_array_equal(np.float32(output["data"]), v1_scores(server, history=["i9"]))


@pytest.mark.parametrize(
    ("inputs", "status", "cause"),
    [
        ([USER], 422, "item_ids"),
        ([USER, USER, CANDIDATES], 422, "twice"),
        ([USER, tensor("items", ITEMS)], 422, "inputs[1].name"),
        ([tensor("user_id", ["a", "b"]), CANDIDATES], 422, "user_id: its shape"),
        ([USER, tensor("item_ids", [1.0], "FP32")], 422, "datatype"),
        ([USER, tensor("item_ids", [1.0], "INT64")], 422, "item_ids: INT64"),
        ([USER, tensor("item_ids", [True], "INT64")], 422, "item_ids: INT64"),
        ([USER, tensor("item_ids", [2**63], "INT64")], 422, "item_ids: INT64"),
        ([USER, tensor("item_ids", ["a", ""])], 422, "item_ids: at position 1"),
        ([USER, tensor("item_ids", [[["a"]]])], 422, "item_ids: at position 0"),
        ([USER, tensor("item_ids", "ab")], 422, "must be a list"),
        ([USER, tensor("item_ids", ITEMS, shape=[4])], 422, "needs 4 values"),
        ([USER, tensor("item_ids", ITEMS, shape=[-1])], 422, "shape"),
        ([USER, tensor("item_ids", ITEMS[:4], shape=[2, 2])], 422, "for each user"),
        ([USER, tensor("item_ids", ITEMS, parameters={"binary_data_size": 0})], 422, "either"),
        ([USER, tensor("item_ids", ITEMS, parameters={"shared_memory_region": "r"})], 422, "shared_memory"),
        ([USER, tensor("item_ids", ["a"] * 51)], 413, "--max-candidates"),
        ([USER, tensor("item_ids", [], shape=[2**31 - 1])], 413, "--max-candidates"),
    ],
)
def test_a_wrong_tensor_is_refused_by_name(server, inputs, status, cause):
    response = server.http.post(INFER, json={"inputs": inputs})
    assert response.status_code == status
    assert cause in response.json()["error"]


@pytest.mark.parametrize(
    ("request_parts", "status", "cause"),
    [
        (binary(prefixed(b"a", b"b"), 3), 422, "must be 3 ids"),
        (binary(prefixed(b"a", b"b"), 1), 422, "must be 1 ids"),
        (binary(b"\x01\x00\x00\x01a", 1), 422, "uint32"),
        (binary(prefixed(b"a" * 257), 1), 422, "1 to 128 bytes"),
        (binary(prefixed(b"\xff"), 1), 422, "UTF-8"),
        (binary(b"\x01" * 9, 1, "INT64"), 422, "needs 8 bytes"),
        (binary(prefixed(b"a") + b"more", 1, size=5), 400, "add up"),
        (binary(prefixed(b"a"), 1, size=6), 400, "add up"),
        ((b"{}", {"inference-header-content-length": "3"}), 400, "Inference-Header"),
        ((b"{}", {"inference-header-content-length": "-1"}), 400, "Inference-Header"),
        ((b"{}", {"content-encoding": "br"}), 400, "gzip or deflate"),
        ((gzip.compress(b" " * 1_000_000), {"content-encoding": "gzip"}), 413, "--max-body-bytes"),
        ((b"", {}), 400, "JSON"),
    ],
)
def test_wrong_bytes_are_refused(server, request_parts, status, cause):
    body, headers = request_parts
    response = server.http.post(INFER, content=body, headers=headers)
    assert response.status_code == status
    assert cause in response.json()["error"]


def plainly_decoded(raw, count):
    """The protocol's definition, and the rule for ids. None if either is broken."""
    ids = []
    while len(raw) >= 4 and 0 < (length := int.from_bytes(raw[:4], "little")) <= min(128, len(raw) - 4):
        ids.append(raw[4 : 4 + length])
        raw = raw[4 + length :]
    sound = all(b"\0" not in each and each.decode(errors="replace").encode() == each for each in ids)
    return [each.decode() for each in ids] if sound and not raw and len(ids) == count else None


@settings(max_examples=400, derandomize=True, deadline=None)
@given(
    st.lists(
        st.sampled_from([b"a", b"ab", b"\1", "é".encode(), b"", b"a\0", b"x" * 128, b"x" * 129]), max_size=3
    ),
    st.lists(st.tuples(st.integers(-20, 20), st.sampled_from([0, 1, 2, 5, 255])), max_size=2),
    st.sampled_from([(0, 0), (0, FEW_IDS + 1), (FEW_IDS + 1, 0)]),
)
def test_both_decoders_agree_with_the_definition(ids, changes, padding):
    ids = [b"a"] * padding[0] + ids + [b"a"] * padding[1]
    raw = bytearray(prefixed(*ids))
    for position, value in changes if raw else ():
        raw[position % len(raw)] = value
    try:
        decoded = read_request(*binary(bytes(raw), len(ids)), Settings(None))[1]["item_ids"]
    except Refusal:
        decoded = None
    assert decoded == plainly_decoded(bytes(raw), len(ids))


def test_many_binary_ids_get_the_scores_of_v1(server, triton):
    item_ids = [f"i{number}" for number in range(FEW_IDS)] + ITEMS
    scores, _ = triton(triton_infer, "u1", item_ids, True)
    np.testing.assert_array_equal(scores, v1_scores(server, "u1", item_ids), strict=True)


def test_damaged_requests_get_no_5xx(server):
    chance = random.Random(0)
    body, headers = binary(prefixed(*map(str.encode, ITEMS[:3])), 3)
    statuses = set()
    for _ in range(200):
        damaged = bytearray(body)
        damaged[chance.randrange(len(body))] = chance.choice(b'\0\xff019-.e[]{}", ')
        statuses.add(server.http.post(INFER, content=bytes(damaged), headers=headers).status_code)
    assert statuses == {200, 400, 422}


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({}, 200),
        ({"Content-Type": "application/octet-stream"}, 200),
        ({"Authorization": ""}, 401),
        ({"Origin": "https://shop.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "shop.example"}, 403),
        ({"Content-Type": "text/plain"}, 400),
        ({"Content-Type": "application/x-www-form-urlencoded"}, 400),
    ],
)
def test_who_may_infer(server, headers, status):
    body = json.dumps({"inputs": [USER, CANDIDATES]})
    assert server.http.post(INFER, content=body, headers=headers).status_code == status


def test_only_health_and_the_servers_name_need_no_key(server):
    with server.client() as anonymous:
        for path in ("", "/health/live", "/health/ready"):
            assert anonymous.get(f"/v2{path}").status_code == 200
        for path in ("", "/ready", "/config", "/versions/1"):
            assert anonymous.get(f"/v2/models/dien{path}").status_code == 401


def test_requests_are_counted_under_their_template(server):
    def counts():
        route = {"route": "/v2/models/{model}/infer"}
        return np.array(
            [
                server.metric("penchant_requests_total", **route, model="dien", status="200"),
                server.metric("penchant_requests_total", **route, model="unknown", status="404"),
                server.metric("penchant_stage_seconds_count", model="dien", stage="score"),
            ]
        )

    before = counts()
    server.post(INFER, inputs=[USER, CANDIDATES])
    server.http.post("/v2/models/other/infer", json={"inputs": [USER, CANDIDATES]})
    assert list(counts() - before) == [1, 1, 1]
