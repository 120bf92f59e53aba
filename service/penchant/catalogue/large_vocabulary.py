"""Ids to rows, for vocabularies that outgrow the CPU's caches."""

from collections.abc import Sequence

import numpy as np

from penchant.catalogue.vocabulary import RESERVED, Vocabulary
from penchant.system.hashing import ABSENT, KeyIndex, keys_of


class LargeVocabulary(Vocabulary):
    """The ids that it starts with must be distinct. Later ones are found in the plain dict."""

    def __init__(self, ids: Sequence[str]) -> None:
        super().__init__(ids)
        self._index = KeyIndex()
        self._index.add(keys_of(ids))

    def rows(self, ids: Sequence[str]) -> np.ndarray:
        found = self._index.find(keys_of(ids))
        rows = found + RESERVED  # which turns ABSENT into UNKNOWN
        if len(self.ids) > self._index.size and (missed := (found == ABSENT).nonzero()[0].tolist()):
            rows[missed] = super().rows([ids[at] for at in missed])
        return rows
