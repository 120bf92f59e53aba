"""An item that is posted after training gets its text's vector from one worker, through the store."""

import asyncio
import secrets
from collections.abc import Mapping

from penchant.serving.model_registry import Loaded
from penchant.stores import Store

LEASE_SECONDS = 5.0  # so that the other workers have followed the catalogue by the time that it ends
ITEMS_AT_A_TIME = 64


class TextEmbedder:
    def __init__(self, store: Store, serving: Mapping[str, Loaded]) -> None:
        self._store, self._serving, self._name = store, serving, secrets.token_hex(8)

    async def embed(self) -> None:
        for model in [loaded.model for loaded in self._serving.values()]:
            text = model.manifest.text
            while text and model.catalogue.unembedded and await self._holds(f"embedder-{text.digest}"):
                if vectors := await asyncio.to_thread(model.embed_texts, ITEMS_AT_A_TIME):
                    await self._store.put_items(vectors)

    def embed_for_this_run(self) -> None:
        """For a command that only reads, and cannot count on a server to have done it."""
        for loaded in self._serving.values():
            loaded.model.embed_texts()

    async def _holds(self, lease: str) -> bool:
        holder = await self._store.set_note(lease, self._name, LEASE_SECONDS, replace=False)
        if holder == self._name:
            await self._store.set_note(lease, self._name, LEASE_SECONDS)
        return holder in (None, self._name)
