"""The `plain` checkpoint layout: the `state_dict` of a tutorial DIEN, of any widths."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from penchant.bundles.bundle import Card
from penchant.catalogue.vocabulary import Vocabulary
from penchant.errors import UserError
from penchant.records.history import HistoryRule
from penchant_train.data.entities import Entities
from penchant_train.export.publishing import export
from penchant_train.importers import copy_weights
from penchant_train.importers.copy_weights import Dense, Perceptron
from penchant_train.importers.ids import check_ids, read_ids
from penchant_train.importers.plain_model import PlainDien
from penchant_train.models.recipe import recipe_for
from penchant_train.models.scorer import Scorer, load_tensors

ITEMS, USERS = "item_embedding.weight", "user_embedding.weight"
WRAPPERS = ("state_dict", "model_state_dict", "model")
PADDING_NAMES = ("", "<pad>", "[pad]", "<padding>", "__pad__")
SLOPES = {f"{network}.{at}.weight" for network in ("attention.network", "predictor") for at in (1, 3)}

Weights = dict[str, Tensor]


def import_plain(
    checkpoint: Path,
    out: Path,
    name: str | None,
    history_length: int,
    item_vocabulary: Path | None,
    user_vocabulary: Path | None,
    ids_are_rows: bool,
    force: bool = False,
) -> Path:
    files = item_vocabulary, user_vocabulary
    if any((file is None) != ids_are_rows for file in files):
        raise UserError(
            "a checkpoint does not say which id each row stands for. "
            "Give either --item-vocabulary and --user-vocabulary, or --ids-are-rows"
        )
    item_ids, user_ids = (read_ids(file) if file else None for file in files)
    scorer = scorer_from_plain(_read(checkpoint), item_ids, user_ids, history_length)
    return export(scorer, out, name, force=force)


def _read(path: Path) -> Mapping[str, Any]:
    if path.suffix != ".safetensors":
        return load_tensors(path)
    try:
        return load_file(path)
    except (OSError, SafetensorError) as error:
        raise UserError(f"cannot read {path} as safetensors: {error}") from error


@torch.no_grad()
def scorer_from_plain(
    state_dict: Mapping[str, Any],
    item_ids: Sequence[str] | None,
    user_ids: Sequence[str] | None,
    history_length: int = 100,
) -> Scorer:
    """Ids are in row order, or None where an id is its row number.

    `item_ids` start at row 1, or with one more in front that stands for the padding row.
    """
    weights = _unwrapped(state_dict)
    _check_layout(weights)
    items, users = weights[ITEMS][1:], weights[USERS]
    attention, head = _perceptron(weights, "attention.network"), _perceptron(weights, "predictor")
    cell = {name: _dense(weights, f"evolution.cell.{name}_linear") for name in ("input", "hidden")}
    widths = {
        "user_width": users.shape[1],
        "width": items.shape[1],
        "state_width": cell["hidden"].weight.shape[1],
    }
    shape = copy_weights.architecture(attention, head) | widths
    scorer = Scorer(
        recipe_for("dien", history_length=history_length, evolution="augru", **shape),
        Card(kind="dien", history=HistoryRule(history_length), labels="imported"),
        Entities(Vocabulary(_item_ids(item_ids, len(items)))),
        Entities(Vocabulary(_user_ids(user_ids, len(users)))),
    )
    scorer.history.ids.weight.copy_(copy_weights.with_reserved_rows(items))
    scorer.user.ids.weight.copy_(copy_weights.with_reserved_rows(users))

    network: Any = scorer.network
    for name, parameter in network.extractor.named_parameters():
        parameter.copy_(weights[f"extractor.cell.{name.removesuffix('_l0')}"])
    copy_weights.fill_attention(network.stages.attend, attention, query_first=False)
    copy_weights.fill_linear(network.stages.evolve.input, cell["input"])
    copy_weights.fill_linear(network.stages.evolve.hidden, cell["hidden"])
    user, candidate, interest = head.layers[0].weight.split(list(widths.values()), 1)
    copy_weights.fill_head(network, head, candidate, interest, user)
    return scorer.eval()


def _unwrapped(checkpoint: Mapping[str, Any]) -> Weights:
    """The model's tensors in float32, without the prefix that DataParallel, Lightning or a compiler adds."""
    if "penchant_checkpoint" in checkpoint:
        raise UserError("this checkpoint is Penchant's own. Publish it with `penchant export`")
    inner = next((checkpoint[key] for key in WRAPPERS if isinstance(checkpoint.get(key), dict)), checkpoint)
    tensors = {str(name): value for name, value in inner.items() if isinstance(value, Tensor)}
    prefixes = [name.removesuffix(ITEMS) for name in tensors if name.endswith(ITEMS)]
    if len(prefixes) != 1:
        raise UserError(
            f"a plain checkpoint has one tensor named {ITEMS}, and this has {len(prefixes)}. It starts with: "
            f"{', '.join(map(str, list(inner)[:6]))}. Save one model's state_dict(), "
            "or for a DeepCTR-Torch model use penchant_train.import_model"
        )
    return {
        name.removeprefix(prefixes[0]): tensor.detach().float().cpu()
        for name, tensor in tensors.items()
        if name.startswith(prefixes[0])
    }


def _check_layout(weights: Weights) -> None:
    """Compare with a model of the same widths. Dropping an extra tensor could change the scores."""
    expected = _layout(weights)
    for name, shape in expected.items():
        found = _tensor(weights, name).shape
        if found != shape and not (name in SLOPES and found == expected[_bias_before(name)]):
            raise UserError(
                f"the tensor {name} has the shape {list(found)}, and the checkpoint's other tensors call for "
                f"{list(shape)}. See the plain layout in docs/importing.md"
            )
    if extra := [name for name in weights if name not in expected and not name.startswith("auxiliary.")]:
        raise UserError(
            f"the plain layout has no place for {', '.join(extra[:6])}, and scores without that could be "
            "wrong. Remove from the checkpoint what only training reads"
        )


def _layout(weights: Weights) -> dict[str, torch.Size]:
    def matrix(name: str, fewest_rows: int = 1) -> torch.Size:
        shape = _tensor(weights, name).shape
        if len(shape) != 2 or shape[0] < fewest_rows or not shape[1]:
            raise UserError(
                f"the tensor {name} must be a matrix of {fewest_rows} or more rows, not {list(shape)}"
            )
        return shape

    (users, user_width), (item_rows, width) = matrix(USERS), matrix(ITEMS, 2)
    with torch.device("meta"):
        model = PlainDien(
            users,
            item_rows - 1,
            width,
            user_width=user_width,
            state_width=matrix("evolution.cell.hidden_linear.weight")[1],
            attention_layers=[matrix(f"attention.network.{at}.weight")[0] for at in (0, 2)],
            head_layers=[matrix(f"predictor.{at}.weight")[0] for at in (0, 2)],
        )
    return {name: tensor.shape for name, tensor in model.state_dict().items()}


def _tensor(weights: Weights, name: str) -> Tensor:
    if name not in weights:
        raise UserError(f"the checkpoint has no tensor {name}. See the plain layout in docs/importing.md")
    return weights[name]


def _bias_before(slope: str) -> str:
    network, at, _ = slope.rsplit(".", 2)
    return f"{network}.{int(at) - 1}.bias"


def _dense(weights: Weights, name: str) -> Dense:
    return Dense(weights[f"{name}.weight"], weights[f"{name}.bias"])


def _perceptron(weights: Weights, name: str) -> Perceptron:
    return Perceptron(
        [_dense(weights, f"{name}.{at}") for at in (0, 2, 4)],
        [copy_weights.prelu(weights[f"{name}.{at}.weight"]) for at in (1, 3)],
    )


def _item_ids(ids: Sequence[str] | None, count: int) -> Sequence[str]:
    if ids is None:
        return [str(row) for row in range(1, count + 1)]
    # A padding line is also known by its name, or a file that lacks one id would shift all by a row.
    names_padding = len(ids) == count + 1 or any(first.lower() in PADDING_NAMES for first in ids[:1])
    real = ids[names_padding:]
    if len(real) != count:
        raise UserError(
            f"the item vocabulary has {len(ids):,} lines, and {ITEMS} has {count + 1:,} rows. "
            f"List the ids of rows 1 to {count:,}, with or without a first line for the padding row"
        )
    return check_ids(real, "the item vocabulary", first_line=1 + names_padding)


def _user_ids(ids: Sequence[str] | None, count: int) -> Sequence[str]:
    if ids is None:
        return [str(row) for row in range(count)]
    if len(ids) != count:
        raise UserError(
            f"the user vocabulary has {len(ids):,} lines, and {USERS} has {count:,} rows. "
            "List one id for every row, from row 0, without a header"
        )
    return check_ids(ids, "the user vocabulary")
