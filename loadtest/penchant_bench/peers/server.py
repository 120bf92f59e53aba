"""The HTTP peer: plain FastAPI, redis-py and a hand-split graph. It has no metrics, limits or keys.

    python -m penchant_bench.peers.server REDIS_URL [FOLDER]

FOLDER holds ids.json and a graph `<T>.onnx` for each history length. Without it there is no model at all.
"""

import json
import sys
from pathlib import Path
from typing import Any

import uvicorn
from fastapi import FastAPI
from pydantic import BaseModel
from redis.asyncio import Redis

from penchant_bench.peers.scoring import Peer

KEY_PREFIX = "peer:"  # of a list of item ids, the cheapest history that Redis can hold
HISTORY_LENGTH = 100


class PeerRequest(BaseModel):
    user_id: str
    candidates: list[str]


class PeerReply(BaseModel):
    scores: list[float]


def application(redis_url: str, folder: str | None = None) -> FastAPI:
    app, peers = FastAPI(), {}
    redis: Any = Redis.from_url(redis_url, decode_responses=True)
    if folder:
        ids = json.loads(Path(folder, "ids.json").read_text())
        peers = {int(graph.stem): Peer(graph.read_bytes(), **ids) for graph in Path(folder).glob("*.onnx")}

    # On one core, scoring on the event loop beats handing over to a thread.
    @app.post("/v1/score")
    async def score(request: PeerRequest) -> PeerReply:
        history = await redis.lrange(KEY_PREFIX + request.user_id, -HISTORY_LENGTH, -1)
        if not peers:
            return PeerReply(scores=[0.5] * len(request.candidates))
        return PeerReply(
            scores=peers[len(history)].score(request.user_id, request.candidates, history).tolist()
        )

    return app


if __name__ == "__main__":
    uvicorn.run(application(*sys.argv[1:]), host="127.0.0.1", port=0, access_log=False, timeout_keep_alive=75)
