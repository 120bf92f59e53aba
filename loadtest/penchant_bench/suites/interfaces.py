"""Every other way in, on both stores, beside `/v1/score` on Redis."""

import struct
import subprocess
from collections.abc import Sequence
from time import perf_counter

import httpx
import numpy as np
import orjson

from penchant import Client
from penchant.reports.report import Row, Section, Table
from penchant.reports.timing import check_agreement, interleave
from penchant_bench.fixtures import Fixtures
from penchant_bench.generator import Generator, Target, post
from penchant_bench.processes import PENCHANT, Process, Server
from penchant_bench.rates import CONNECTIONS, asking, compare_rates, first_reply
from penchant_bench.workloads import Request, Shape, draw_requests

BASELINE, ON_SQLITE, V2_JSON, V2_BINARY = "/v1/score", "/v1/score on SQLite", "/v2, JSON", "/v2, binary"
INFER = "/v2/models/reference/infer"


def run(fixtures: Fixtures) -> Section:
    with (
        fixtures.as_client(),
        fixtures.serve(fixtures.reference_bundle) as on_redis,
        fixtures.serve(fixtures.reference_bundle, store=fixtures.sqlite) as on_sqlite,
    ):
        tables = [
            _routes(fixtures, on_redis, on_sqlite),
            _clients(fixtures, on_redis),
            _score_command(fixtures),
            _events(fixtures, {"Redis": on_redis, "SQLite": on_sqlite}),
        ]
    return Section("Other ways in", tables, f"Reference: {fixtures.reference}. Small: {fixtures.small}.")


def _routes(fixtures: Fixtures, on_redis: Server, on_sqlite: Server) -> Table:
    rows: list[Row] = []
    for workload, requests in fixtures.workloads.items():
        targets = {
            BASELINE: asking(on_redis, requests),
            ON_SQLITE: asking(on_sqlite, requests),
            V2_JSON: Target(on_redis.port, list(map(_infer_json, requests))),
            V2_BINARY: Target(on_redis.port, list(map(_infer_binary, requests))),
            "/v1/score with explain": asking(on_redis, requests, explain=True),
            "/v1/rank of the candidates": asking(on_redis, requests, "/v1/rank"),
        }
        with Generator(targets[V2_BINARY]) as generator:
            raw = generator.exchange()[-4 * len(requests[0].candidates) :]
        check_agreement(
            {name: first_reply(targets[name])["scores"] for name in (BASELINE, ON_SQLITE)}
            | {V2_JSON: first_reply(targets[V2_JSON])["outputs"][0]["data"]}
            | {V2_BINARY: np.frombuffer(raw, "<f4")}
        )
        rates = compare_rates(targets, fixtures.seconds(1.5))
        rows += [
            {"workload": workload, "way": name}
            | rate.cells()
            | {f"x {BASELINE}": rate.per_second / rates[BASELINE].per_second}
            for name, rate in rates.items()
        ]
    return Table(f"The reference DIEN with Redis, over {CONNECTIONS} connections", rows, fixtures.placement)


def _tensors(request: Request) -> dict[str, Sequence[str]]:
    return {"user_id": [request.user_id], "item_ids": request.candidates}


def _described(name: str, ids: Sequence[str]) -> dict[str, object]:
    return {"name": name, "shape": [len(ids)], "datatype": "BYTES"}


def _infer_json(request: Request) -> bytes:
    inputs = [_described(name, ids) | {"data": ids} for name, ids in _tensors(request).items()]
    return post(INFER, {"inputs": inputs})


def _infer_binary(request: Request) -> bytes:
    """As tritonclient sends it by default."""
    inputs, raw = [], b""
    for name, ids in _tensors(request).items():
        data = b"".join(struct.pack("<I", len(id_)) + id_ for id_ in map(str.encode, ids))
        inputs.append(_described(name, ids) | {"parameters": {"binary_data_size": len(data)}})
        raw += data
    head = orjson.dumps({"inputs": inputs, "parameters": {"binary_data_output": True}})
    return post(INFER, head + raw, {"Inference-Header-Content-Length": len(head)})


def _clients(fixtures: Fixtures, server: Server) -> Table:
    rows: list[Row] = []
    with (
        Client(server.url, timeout=60, trust_env=False) as client,
        httpx.Client(base_url=server.url, timeout=60, trust_env=False) as plain,
    ):

        def by_httpx(request: Request) -> list[float]:
            return plain.post("/v1/score", json=request.body()).raise_for_status().json()["scores"]

        def by_client(request: Request) -> list[float]:
            return client.score(request.user_id, request.candidates).scores

        for workload, requests in fixtures.workloads.items():
            # The untimed first call takes the last request.
            with Generator(asking(server, requests[-1:] + requests[:-1])) as generator:
                contenders = {
                    "ready-made bytes on a socket": lambda _: orjson.loads(generator.exchange())["scores"],
                    "plain httpx": by_httpx,
                    "penchant.Client": by_client,
                }
                timings = interleave(contenders, requests, fixtures.seconds(1.5), same_scores=True)
            rows.append(
                {"workload": workload} | {f"{name} ms": t.milliseconds for name, t in timings.items()}
            )
    return Table("Clients, one request at a time", rows)


def _score_command(fixtures: Fixtures) -> Table:
    rows: list[Row] = []
    for (workload, requests), repeats in zip(
        fixtures.workloads.items(), fixtures.size((1, 30), quick=(1, 1)), strict=True
    ):
        file = fixtures.new_folder() / "requests.jsonl"
        file.write_bytes(repeats * b"".join(orjson.dumps(request.body()) + b"\n" for request in requests))
        command = [
            *PENCHANT,
            "score",
            "--models",
            fixtures.models_folder(fixtures.reference_bundle),
            "--device",
            "cpu",
            file,
        ]
        with Process(
            [*command, "--store", fixtures.redis], fixtures.timed_core, stdout=subprocess.PIPE
        ) as process:
            times = [perf_counter() for _ in process.popen.stdout]
            process.await_success()
        rows.append(
            {"workload": workload, "lines": len(times), "first reply after s": times[0] - process.started}
            | {"then lines/s": (len(times) - 1) / (times[-1] - times[0])}
        )
    return Table("penchant score with Redis, on one core", rows)


def _events(fixtures: Fixtures, servers: dict[str, Server]) -> Table:
    """The server stamps each event, so every one is new. They go to users whom no other suite asks about."""
    others = draw_requests(
        fixtures.items, Shape(1, 0), fixtures.size(20_000, quick=200), first_user=len(fixtures.users)
    )
    events = [{"user_id": request.user_id, "item_id": request.history[0]} for request in others]
    rows: list[Row] = []
    for size in (1, 100):
        messages = [
            post("/v1/events", {"events": events[at : at + size]}) for at in range(0, len(events), size)
        ]
        targets = {store: Target(server.port, messages) for store, server in servers.items()}
        rows += [
            {"events a request": size, "store": store, "events/s": size * rate.per_second} | rate.cells()
            for store, rate in compare_rates(targets, fixtures.seconds(1)).items()
        ]
    note = "SQLite waits for the disk on every write. This Redis saves nothing."
    return Table(f"/v1/events, over {CONNECTIONS} connections", rows, note)
