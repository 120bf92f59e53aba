"""`penchant score`."""

import asyncio
import json
import subprocess

import numpy as np

from penchant import Model
from penchant.records.history import Event, Item
from penchant.stores import open_store
from support.servers import PENCHANT, environment, flags

FRESH = Item("fresh", {"category": "c2"})


def run_score(folder, source, stdin=b"", **settings):
    command = [*PENCHANT, "score", *flags(engine="onnx", **settings), source]
    result = subprocess.run(
        command, cwd=folder, env=environment(), input=stdin, capture_output=True, timeout=120
    )
    assert b"Traceback" not in result.stderr
    return (
        result.returncode,
        [json.loads(line) for line in result.stdout.splitlines()],
        result.stderr.decode(),
    )


def test_it_reads_histories_and_items_from_the_store(models, store_url, tmp_path):
    async def fill():
        async with open_store(store_url) as store:
            await store.add([Event("u1", 2, "fresh"), Event("u1", 1, "i9")])
            await store.put_items([FRESH])

    asyncio.run(fill())
    names, candidates = ["dien", "rtcn"], ["i1", "fresh", 7]
    lines = [json.dumps({"user_id": "u1", "candidates": candidates, "model": name}) for name in names]
    (tmp_path / "requests.jsonl").write_text("\r\n\r\n".join(lines), encoding="utf-8-sig")
    code, replies, log = run_score(tmp_path, "requests.jsonl", models=models, store=store_url)
    assert (code, [reply["request_id"] for reply in replies]) == (0, ["line-1", "line-3"])
    assert store_url in log
    assert "empty" not in log
    for name, reply in zip(names, replies, strict=True):
        model = Model.load(models / name, engine="onnx")
        model.update_items([FRESH])
        np.testing.assert_allclose(
            reply["scores"], model.score("u1", candidates, history=["i9", "fresh"]), 1e-5
        )
        assert reply["unknown_items"] == ["7"]


def test_a_bad_line_gets_an_error_in_its_place_and_exit_code_2(models, tmp_path):
    good = b'{"user_id": "u1", "candidates": ["i1"]}'
    lines = [good, b'{"user_id": "u1"}', b"x" * 1000, good.ljust(100), b"\xff", good]
    code, replies, log = run_score(tmp_path, "-", b"\n".join(lines), models=models, max_body_bytes=100)
    assert (code, ["error" in reply for reply in replies]) == (2, [False, True, True, False, True, False])
    assert "error: line 2: candidates: this field is required (3 lines" in log
    assert "the store is empty" in log


def test_a_missing_file_or_store_is_reported(models, redis_server, tmp_path):
    code, replies, log = run_score(tmp_path, "absent.jsonl", models=models)
    assert (code, replies) == (2, [])
    assert "absent.jsonl" in log
    redis_server.kill()
    request = b'{"user_id": "u1", "candidates": ["i1"]}'
    code, replies, log = run_score(tmp_path, "-", request, models=models, store=redis_server.url)
    assert (code, replies) == (1, [])
    assert redis_server.address in log.splitlines()[-1]
