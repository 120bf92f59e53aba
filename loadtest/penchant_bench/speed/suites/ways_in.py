"""Every other way in, on both stores, beside `/v1/score` on Redis."""

import struct
from collections.abc import Iterator

import httpx
import orjson

from penchant import Client
from penchant.reports.report import Row, Section, Table
from penchant.reports.timing import check_agreement
from penchant_bench.processes import Server, penchant
from penchant_bench.speed.fixtures import Fixtures
from penchant_bench.speed.generator import Target, post
from penchant_bench.speed.rates import asking, first_reply
from penchant_bench.speed.runners import Contenders, as_commands, in_process, over_http
from penchant_bench.speed.workloads import USERS, Request

BASELINE, ON_SQLITE, V2_JSON = "/v1/score", "/v1/score on SQLite", "/v2, JSON"


def interfaces(fixtures: Fixtures) -> Section:
    with (
        fixtures.serve(fixtures.reference_bundle) as on_redis,
        fixtures.serve(fixtures.reference_bundle, store=fixtures.sqlite) as on_sqlite,
    ):
        parts = {
            "The reference DIEN with Redis": _routes(fixtures, on_redis, on_sqlite),
            "Clients, one request at a time": _clients(fixtures, on_redis),
            "penchant score with Redis": _score_command(fixtures),
        }
        tables = [Table(title, list(rows), names=2) for title, rows in parts.items()]
    return Section("Other ways in", tables, f"{fixtures.shapes} {fixtures.placement}")


def _routes(fixtures: Fixtures, on_redis: Server, on_sqlite: Server) -> Iterator[Row]:
    for workload, requests in fixtures.workloads.items():
        targets = {
            BASELINE: asking(on_redis, requests),
            ON_SQLITE: asking(on_sqlite, requests),
            V2_JSON: Target(on_redis.port, [_infer(request, binary=False) for request in requests]),
            "/v2, binary": Target(on_redis.port, [_infer(request, binary=True) for request in requests]),
            "/v1/score with explain": asking(on_redis, requests, explain=True),
            "/v1/rank of the candidates": asking(on_redis, requests, "/v1/rank"),
        }
        scores = {name: first_reply(targets[name])["scores"] for name in (BASELINE, ON_SQLITE)}
        check_agreement(scores | {V2_JSON: first_reply(targets[V2_JSON])["outputs"][0]["data"]})
        yield from over_http(fixtures, targets, 1.5, [BASELINE], workload=workload).values()


def _infer(request: Request, binary: bool) -> bytes:
    """Binary is what tritonclient sends by default."""
    inputs, raw = [], b""
    for name, ids in {"user_id": [request.user_id], "item_ids": request.candidates}.items():
        data = b"".join(struct.pack("<I", len(id_)) + id_ for id_ in map(str.encode, ids)) * binary
        content: Row = {"parameters": {"binary_data_size": len(data)}} if binary else {"data": ids}
        inputs.append({"name": name, "shape": [len(ids)], "datatype": "BYTES"} | content)
        raw += data
    head = orjson.dumps({"inputs": inputs, "parameters": {"binary_data_output": binary}})
    headers = {"Inference-Header-Content-Length": len(head)} if binary else None
    return post("/v2/models/reference/infer", head + raw, headers)


def _clients(fixtures: Fixtures, server: Server) -> Iterator[Row]:
    with (
        Client(server.url, timeout=60, trust_env=False) as client,
        httpx.Client(base_url=server.url, timeout=60, trust_env=False) as plain,
    ):
        clients: Contenders = {
            "httpx": lambda request: plain.post("/v1/score", json=request.body()).json()["scores"],
            "penchant.Client": lambda request: client.score(request.user_id, request.candidates).scores,
        }
        for workload, requests in fixtures.workloads.items():
            yield from in_process(
                fixtures, clients, requests, 1.5, ["httpx"], True, workload=workload
            ).values()


def _score_command(fixtures: Fixtures) -> Iterator[Row]:
    models, file = fixtures.reference_bundle.parents[1], fixtures.new_folder() / "requests.jsonl"
    command = penchant("score", file, models=models, device="cpu", store=fixtures.redis)
    for workload, requests in fixtures.workloads.items():
        for count in 1, fixtures.size(USERS * (4 if workload == "reference" else 30), quick=10):
            file.write_bytes(b"\n".join(orjson.dumps(requests[at % USERS].body()) for at in range(count)))
            yield from as_commands(fixtures, {f"{count:,} requests": command}, workload=workload).values()
