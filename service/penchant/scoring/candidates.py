"""The items that a ranking chooses among."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from penchant.catalogue.items import Catalogue
from penchant.scoring.query import Query


class Candidates(NamedTuple):
    items: Sequence[str]
    rows: np.ndarray  # [C] in the catalogue
    unknown: list[str]  # among those that were given, each once

    @classmethod
    def of(cls, catalogue: Catalogue, items: Sequence[str]) -> "Candidates":
        rows = catalogue.vocabulary.rows(items)
        missing = catalogue.is_unknown(rows).nonzero()[0].tolist()
        return cls(items, rows, list(dict.fromkeys([items[at] for at in missing])))

    @classmethod
    def eligible(cls, catalogue: Catalogue, items: Sequence[str], query: Query) -> "Candidates":
        """These and the pinned items, each once, less those that are excluded, filtered or unavailable."""
        distinct = dict.fromkeys([*items, *query.pinned])
        for item in query.exclude:
            distinct.pop(item, None)
        items, rows, unknown = cls.of(catalogue, list(distinct))
        kept = catalogue.eligible(rows, query.filter)
        if deleted := set(catalogue.deleted_among(unknown)):
            kept = kept[[items[at] not in deleted for at in kept.tolist()]]
        if len(kept) < len(rows):
            items, rows = [items[at] for at in kept.tolist()], rows[kept]
        return cls(items, rows, unknown)
