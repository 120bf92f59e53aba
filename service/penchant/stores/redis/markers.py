"""Notice that Redis has lost its data, by small keys that go with it."""

import secrets

from penchant.stores.redis.client import RedisClient

CLUSTER_MARKERS = 64  # spread over the hash slots, so that one emptied shard is noticed too
LOADED = "loaded"


class LossMarkers:
    def __init__(self, client: RedisClient, prefix: str, *, clustered: bool) -> None:
        self._client = client
        self._keys = [f"{prefix}marker:{number}" for number in range(CLUSTER_MARKERS if clustered else 1)]
        self._first_seen: list[str] | None = None

    async def lost(self, earlier: bool) -> bool:
        """The values are random, because a server that starts after a loss sets the markers again."""
        values = await self._read()
        if self._first_seen is None:
            if None in values:
                await self._client.pipeline([("SET", key, secrets.token_hex(8), "NX") for key in self._keys])
                values = await self._read()
            self._first_seen = [LOADED] * len(values) if earlier else values
        return any(
            value not in (first, LOADED) for first, value in zip(self._first_seen, values, strict=True)
        )

    async def mark_loaded(self) -> None:
        await self._client.pipeline([("SET", key, LOADED) for key in self._keys])

    async def _read(self) -> list[str]:
        return await self._client.pipeline([("GET", key) for key in self._keys])
