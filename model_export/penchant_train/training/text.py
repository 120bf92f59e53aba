"""Giving a log's items the vectors of their texts."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import TypeVar

import numpy as np
from safetensors.numpy import save

from penchant.bundles.text import TEXT_WIDTH, TextSettings
from penchant.engines.text_encoder import FILES, PROBE, TextEncoder, Transformer, projected
from penchant.errors import UserError
from penchant.records.names import column_name
from penchant.system.cpus import available_cpus
from penchant_train.data.entities import Column, Entities, TextModel
from penchant_train.data.loading import Sources

DEFAULT_MODEL = "intfloat/e5-small-v2"
MOST_FITTED = 20_000  # texts, from which the projection is worked out

Vector = TypeVar("Vector")


def with_new_text(items: Entities, sources: Sources, say: Callable[[str], None]) -> Entities:
    """By a new encoder: a pretrained model, and the axes along which these texts differ most."""
    if not sources.text:
        return items
    from penchant_train.importers.pretrained_text import import_text_model  # needs the extra

    columns, source = tuple(map(column_name, sources.text)), sources.text_model or DEFAULT_MODEL
    settings = TextSettings(columns=columns, model=source, digest="")
    texts = _texts(items, settings)
    if not (distinct := sorted(set(texts) - {""})):
        raise UserError(f"--text {columns[0]}: it is blank for every item")
    say(f"Reading {len(distinct):,} texts with {source}.")
    graph, tokenizer = import_text_model(source)
    transformer = Transformer(graph, tokenizer)
    fitted = _encoded(transformer, distinct[:: -(-len(distinct) // MOST_FITTED)])
    projection = _principal_axes(np.array(list(fitted.values()))) | {"probe": transformer(PROBE)}
    contents = graph, tokenizer, save(projection)
    settings.digest = hashlib.sha256(b"".join(contents)).hexdigest()[:12]
    known = {text: projected(vector, projection) for text, vector in fitted.items()}
    return _with_vectors(items, TextModel(settings, dict(zip(FILES, contents, strict=True))), known)


def with_earlier_text(items: Entities, old: Entities) -> Entities:
    """By the encoder that `old` was read with, if any. Only the texts that are new are encoded."""
    if old.text is None:
        return items
    vectors = old.attributes[old.text.settings.attribute]
    known = dict(
        zip(_texts(old, old.text.settings), (vectors.values[at] for at in vectors.codes), strict=True)
    )
    return _with_vectors(items, old.text, known)


def _with_vectors(items: Entities, model: TextModel, known: Mapping[str, str]) -> Entities:
    texts = _texts(items, model.settings)
    vectors = {"": "", **known}
    vectors |= _encoded(TextEncoder(model.files), list(set(texts) - vectors.keys()))
    column = Column.of([vectors[text] for text in texts])
    return replace(items, attributes=items.attributes | {model.settings.attribute: column}, text=model)


def _texts(items: Entities, settings: TextSettings) -> list[str]:
    return [settings.text_of(items.attributes_at(row)) for row in range(items.vocabulary.size)]


def _encoded(encode: Callable[[str], Vector], texts: Sequence[str]) -> dict[str, Vector]:
    with ThreadPoolExecutor(available_cpus()) as pool:
        return dict(zip(texts, pool.map(encode, texts), strict=True))


def _principal_axes(vectors: np.ndarray) -> dict[str, np.ndarray]:
    """vectors: [N, D] -> their centre [D], and axes [D, TEXT_WIDTH], filled up with zeros if D is less."""
    centre = vectors.mean(0)
    _, directions = np.linalg.eigh((vectors - centre).T @ (vectors - centre))
    axes = np.zeros((len(centre), TEXT_WIDTH), np.float32)
    axes[:, : len(centre)] = directions[:, ::-1][:, :TEXT_WIDTH]
    return {"centre": centre, "axes": axes}
