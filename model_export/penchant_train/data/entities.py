"""Items and users with their attributes, each distinct value held once."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from penchant.catalogue.vocabulary import Vocabulary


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


@dataclass
class Entities:
    """The items or the users. An attribute has a value for each row, and the reserved rows' are blank."""

    vocabulary: Vocabulary
    attributes: dict[str, Column] = field(default_factory=dict)

    def attributes_at(self, row: int) -> dict[str, str]:
        texts = {name: column.values[column.codes[row]] for name, column in self.attributes.items()}
        return {name: text for name, text in texts.items() if text}
