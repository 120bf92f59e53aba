"""A pretrained transformer on ONNX Runtime, and the projection that cuts its vectors down."""

from collections.abc import Mapping

import numpy as np
from safetensors.numpy import load

from penchant.bundles.features import SEPARATOR
from penchant.engines.graphs import Graph
from penchant.errors import BundleError, UserError

FILES = GRAPH, TOKENIZER, PROJECTION = "text.onnx", "text_tokenizer.json", "text_projection.safetensors"
PROBE = "A blue enamel teapot, for 4 cups"
LEAST_AGREEMENT = 0.95  # a cosine. Eight-bit weights alone leave about 0.99


class Transformer:
    def __init__(self, graph: bytes, tokenizer: bytes) -> None:
        try:
            from tokenizers import Tokenizer
        except ImportError:
            raise UserError(
                "this model reads text, which needs tokenizers. "
                "In a clone of Penchant, run: pip install '.[text]'"
            ) from None
        self._graph, self._tokenizer = Graph(graph), Tokenizer.from_buffer(tokenizer)

    def __call__(self, text: str) -> np.ndarray:
        """The mean of the tokens' states. One text at a time, because a quantised graph scales by its
        whole batch, which would make a text's vector depend on the others."""
        ids = np.array([self._tokenizer.encode(text).ids], np.int64)
        inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        states, *_ = self._graph(inputs).values()
        return unit(states[0].mean(0))


class TextEncoder:
    def __init__(self, files: Mapping[str, bytes]) -> None:
        self._transformer = Transformer(files[GRAPH], files[TOKENIZER])
        self._projection = load(files[PROJECTION])
        if self._transformer(PROBE) @ self._projection["probe"] < LEAST_AGREEMENT:
            raise BundleError("the text encoder gives other vectors here than in training. Train it anew")

    def __call__(self, text: str) -> str:
        return projected(self._transformer(text), self._projection)


def projected(vector: np.ndarray, projection: Mapping[str, np.ndarray]) -> str:
    """At length 1, and spelled as any vector attribute is."""
    numbers = unit((vector - projection["centre"]) @ projection["axes"])
    return SEPARATOR.join(f"{number:.3f}" for number in numbers.tolist())


def unit(vector: np.ndarray) -> np.ndarray:
    return vector / max(np.linalg.norm(vector), 1e-6)
