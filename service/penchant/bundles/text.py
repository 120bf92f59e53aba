"""An item's text is read as one more attribute: a vector, which the bundle's encoder works out."""

import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from pydantic import BaseModel

from penchant.bundles.features import FIRST_VALUE, Feature, spelling

TEXT_WIDTH = 64
MOST_CHARACTERS = 1000  # of a column; the encoder reads no further than that anyway
VECTOR_PREFIX = "_text_"  # no caller can give an attribute a name that starts so
#: The table by which the feature embeds a vector as itself, and a blank as zeros.
VECTOR_ITSELF = np.eye(FIRST_VALUE + TEXT_WIDTH, TEXT_WIDTH, -FIRST_VALUE, np.float32)


class TextSettings(BaseModel):
    columns: tuple[str, ...]
    model: str  # the pretrained one that the encoder was made from
    digest: str  # of the encoder's files, so that vectors of different encoders never mix

    @property
    def attribute(self) -> str:
        return VECTOR_PREFIX + self.digest

    @property
    def feature(self) -> Feature:
        return Feature(self.attribute, "vector", centre=(0.0,) * TEXT_WIDTH)

    def text_of(self, attributes: Mapping[str, Any]) -> str:
        texts = (spelling(attributes.get(column))[:MOST_CHARACTERS] for column in self.columns)
        return ". ".join(filter(None, texts))


def label_of(text: str) -> str:
    """What a stored vector starts with, to tell if it is still that of the item's text."""
    return hashlib.blake2b(text.encode(), digest_size=8).hexdigest() + ":"
