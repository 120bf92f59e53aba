"""A peer's way from ids to scores. It needs no torch, so that its server is as light as a real one."""

from collections.abc import Sequence

import numpy as np

from penchant.engines.graphs import Graph

TILE = 500  # more candidates at a time would only push the peer's activations out of the caches


class Peer:
    """Ids are in row order. Item rows start at 1, because row 0 is padding."""

    def __init__(self, graph: bytes, items: Sequence[str], users: Sequence[str]) -> None:
        self._graph = Graph(graph)
        self._items = {item: row for row, item in enumerate(items, 1)}
        self._users = {user: row for row, user in enumerate(users)}

    def score(self, user_id: str, candidates: Sequence[str], history: Sequence[str]) -> np.ndarray:
        inputs = {"user": np.array([self._users[user_id]]), "history": self._rows(history)}
        rows, tiles = self._rows(candidates), list[np.ndarray]()
        for start in range(0, len(rows), TILE):
            tiles += self._graph({**inputs, "candidates": rows[start : start + TILE]}).values()
        return np.concatenate(tiles)

    def _rows(self, items: Sequence[str]) -> np.ndarray:
        return np.fromiter(map(self._items.__getitem__, items), np.int64, len(items))
