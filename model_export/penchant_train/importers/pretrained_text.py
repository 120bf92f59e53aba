"""A pretrained text model, from a hub or a folder, as an ONNX graph and a tokenizer."""

import logging
import tempfile
import warnings
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer
from transformers import AutoModel, AutoTokenizer
from transformers.utils.logging import disable_progress_bar

from penchant.engines.text_encoder import LEAST_AGREEMENT, PROBE, Transformer, unit
from penchant.errors import UserError
from penchant_train.export.graphs import OPSET

MOST_TOKENS = 128
WEIGHTS = "model.safetensors"  # never a pickle, which could run code
READY_GRAPHS = ("onnx/model_quantized.onnx", "onnx/model.onnx", "model.onnx")
TOKENIZER_FILES = ["config.json", "*token*.json", "vocab.*", "merges.txt", "*.model"]


def import_text_model(source: str) -> tuple[bytes, bytes]:
    """The graph and the tokenizer, as `Transformer` takes them."""
    disable_progress_bar()
    try:
        weights = _find_weights(source)
        folder = weights.parent.parent if weights.parent.name == "onnx" else weights.parent
        tokenizer = Tokenizer.from_str(AutoTokenizer.from_pretrained(folder).backend_tokenizer.to_str())
        tokenizer.no_padding()
        tokenizer.enable_truncation(MOST_TOKENS)
        graph = _exported(folder, tokenizer) if weights.name == WEIGHTS else weights.read_bytes()
        found = graph, tokenizer.to_str().encode()
        Transformer(*found)(PROBE * MOST_TOKENS)  # so that no long text fails later, in a server
    except Exception as error:  # each library has errors of its own, for the network and for foreign files
        cause = (str(error).strip() or repr(error)).splitlines()[0].rstrip(".")
        raise UserError(
            f"cannot load the text model {source}: {cause}. --text-model takes a sentence encoder's name "
            "on the Hugging Face hub, or a folder that holds its files"
        ) from error
    return found


def _find_weights(source: str) -> Path:
    """A model on the hub may hold its weights in many forms, and only one of them is downloaded."""
    folder = Path(source).expanduser()
    on_hub = not folder.is_dir()
    if on_hub and source.startswith((".", "/", "~")):
        raise FileNotFoundError("there is no such folder")
    for name in (WEIGHTS, *READY_GRAPHS):
        if on_hub:
            folder = Path(snapshot_download(source, allow_patterns=[name, *TOKENIZER_FILES]))
        if (folder / name).is_file():
            return folder / name
    raise FileNotFoundError(f"it has neither {WEIGHTS} nor an ONNX graph")


class _TokenStates(torch.nn.Module):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.model = AutoModel.from_pretrained(folder, attn_implementation="eager", dtype=torch.float32)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids=ids).last_hidden_state


@torch.no_grad()
def _exported(folder: Path, tokenizer: Tokenizer) -> bytes:
    """With eight-bit weights, which take a quarter of the room."""
    from onnxruntime.quantization import quantize_dynamic  # after `engines`, which turns its telemetry off

    model = _TokenStates(folder).eval()
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings(action="ignore"):
        exact, small = Path(scratch, "exact.onnx"), Path(scratch, "small.onnx")
        torch.onnx.export(
            model,
            (torch.tensor([tokenizer.encode("shorter than the probe").ids]),),
            exact,
            input_names=["input_ids"],
            dynamic_axes={"input_ids": {1: "T"}},
            opset_version=OPSET,
            dynamo=False,
        )
        logging.disable(logging.WARNING)  # it advises a step that is meant for image models
        try:
            # The reduced range keeps sums from overflowing on CPUs without VNNI, so that all CPUs agree.
            quantize_dynamic(exact, small, per_channel=True, reduce_range=True)
        finally:
            logging.disable(logging.NOTSET)
        graph = small.read_bytes()
    expected = unit(model(torch.tensor([tokenizer.encode(PROBE).ids]))[0].mean(0).numpy())
    if Transformer(graph, tokenizer.to_str().encode())(PROBE) @ expected < LEAST_AGREEMENT:
        raise ValueError("its export to ONNX gives other vectors than it does")
    return graph
