"""The items that a ranking chooses among."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from penchant.catalogue.items import Catalogue
from penchant.scoring.query import Query
from penchant.system.keyed_ids import KeyedList, keys_for, with_keys

WORTH_HASHING = 32  # ids. Fewer are found sooner in a dict


class Candidates(NamedTuple):
    items: Sequence[str]
    rows: np.ndarray  # [C] in the catalogue
    unknown: list[str]  # among those that were given, each once

    @classmethod
    def of(cls, catalogue: Catalogue, items: Sequence[str]) -> "Candidates":
        if len(items) >= WORTH_HASHING:
            items = with_keys(items)
        rows = catalogue.vocabulary.rows(items)
        missing = catalogue.is_unknown(rows).nonzero()[0].tolist()
        return cls(items, rows, list(dict.fromkeys([items[at] for at in missing])))

    @classmethod
    def eligible(cls, catalogue: Catalogue, items: Sequence[str], query: Query) -> "Candidates":
        """These and the pinned items, each once, less those that are excluded, filtered or unavailable."""
        given = with_keys([*items, *query.pinned] if query.pinned else items)
        ordered = np.sort(given.keys)
        if query.exclude or (ordered[1:] == ordered[:-1]).any():
            firsts = np.sort(np.unique(given.keys, return_index=True)[1])
            given = _at(given, firsts[~np.isin(given.keys[firsts], keys_for(query.exclude))])
        items, rows, unknown = cls.of(catalogue, given)
        kept = catalogue.eligible(rows, query.filter)
        if deleted := set(catalogue.deleted_among(unknown)):
            kept = kept[[items[at] not in deleted for at in kept.tolist()]]
        if len(kept) < len(rows):
            items, rows = _at(given, kept), rows[kept]
        return cls(items, rows, unknown)


def _at(items: KeyedList, places: np.ndarray) -> KeyedList:
    return KeyedList([items[at] for at in places.tolist()], items.keys[places])
