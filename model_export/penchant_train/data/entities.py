"""Items and users with their attributes, each distinct value held once."""

from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from penchant.bundles.text import VECTOR_ITSELF, TextSettings
from penchant.catalogue.vocabulary import PADDING, UNKNOWN, Vocabulary


@dataclass
class Column:
    """Row i holds `values[codes[i]]`."""

    values: list[str]
    codes: np.ndarray

    @classmethod
    def of(cls, texts: Sequence[str]) -> "Column":
        code_of: dict[str, int] = {}
        codes = np.fromiter((code_of.setdefault(text, len(code_of)) for text in texts), np.int32, len(texts))
        return cls(list(code_of), codes)

    def __getitem__(self, rows: np.ndarray) -> "Column":
        return Column(self.values, self.codes[rows])

    def __add__(self, later: "Column") -> "Column":
        both = Column.of([*self.values, *later.values])
        return both[np.r_[self.codes, later.codes + len(self.values)]]


class TextModel(NamedTuple):
    settings: TextSettings
    files: dict[str, bytes]  # of a `TextEncoder`, by their names in a bundle


@dataclass
class Entities:
    """The items or the users. An attribute has a value for each row, and the reserved rows' are blank."""

    vocabulary: Vocabulary
    attributes: dict[str, Column] = field(default_factory=dict)
    text: TextModel | None = None  # which has given one of the attributes

    def attributes_at(self, row: int) -> dict[str, str]:
        texts = {name: column.values[column.codes[row]] for name, column in self.attributes.items()}
        return {name: text for name, text in texts.items() if text}

    @cached_property
    def text_vectors(self) -> np.ndarray:
        """[rows, TEXT_WIDTH], with zeros for a blank text"""
        assert self.text
        feature = self.text.settings.feature
        column = self.attributes[feature.name]
        return feature.embed_each(column.values, VECTOR_ITSELF)[column.codes]

    def rows_of(self, others: "Entities") -> np.ndarray:
        """For each row of `others`, the same id's here."""
        return np.r_[PADDING, UNKNOWN, self.vocabulary.rows(others.vocabulary.ids)].astype(np.int32)

    def merged(self, others: "Entities", only: Container[str] | None = None) -> "Entities":
        """With its blanks filled from `others`, and those that it lacks added after its own rows.

        only: the ids that may be added
        """
        absent = [
            id_
            for id_ in others.vocabulary.ids
            if (only is None or id_ in only) and self.vocabulary.row(id_) == UNKNOWN
        ]
        both = Entities(Vocabulary(self.vocabulary.ids + absent))
        own, theirs = self.rows_of(both), others.rows_of(both)
        for name in others.attributes | self.attributes:
            first, second = self._texts(name)[own], others._texts(name)[theirs]
            both.attributes[name] = Column.of(np.where(first == "", second, first).tolist())
        return both

    def _texts(self, name: str) -> np.ndarray:
        column = self.attributes.get(name) or Column([""], np.zeros(self.vocabulary.size, np.int32))
        return np.array(column.values, object)[column.codes]
