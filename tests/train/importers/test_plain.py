"""`penchant import --from plain`, against the plain model itself."""

import io
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from penchant import Model
from penchant.cli import build_app
from penchant.engines.graphs import Graph
from penchant.errors import UserError
from penchant_train.importers.ids import read_ids
from penchant_train.importers.plain import scorer_from_plain
from penchant_train.importers.plain_model import PlainDien

STEPS = 12
HISTORY = [7, 1, 9, 3, 3, 2, 8, 5, 6, 9, 4, 1, 2]
CANDIDATES = list(range(1, 10))
ITEM_IDS, USER_IDS = [f"i{row}" for row in CANDIDATES], ["ann", "bob", "007"]
ODD = {"width": 7, "user_width": 3, "state_width": 5, "attention_layers": (11, 6), "head_layers": (13, 4)}


@torch.no_grad()
def plain(per_channel=False, **widths):
    """Weights are enlarged, because small ones hide swapped gates."""
    torch.manual_seed(0)
    model = PlainDien(len(USER_IDS), len(ITEM_IDS), **widths)
    for network in (model.attention.network, model.predictor):
        for at in (1, 3):
            network[at] = torch.nn.PReLU(network[at - 1].out_features if per_channel else 1)
            network[at].weight.uniform_(-0.5, 0.5)
    for name, weight in model.named_parameters():
        weight *= 1 if "embedding" in name else 2.5
    return model.eval()


def rows(user, candidates, history):
    past = history[-STEPS:]
    padded = past + [0] * (STEPS - len(past))
    count = len(candidates)
    return [
        torch.tensor(column) for column in ([user] * count, [padded] * count, [len(past)] * count, candidates)
    ]


@torch.no_grad()
def plain_scores(model, user, candidates, history):
    return model(*rows(user, candidates, history)).sigmoid().numpy()


@pytest.fixture
def run_import(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(checkpoint, *flags):
        build_app()(
            ["import", checkpoint, "--from", "plain", "--out", "models", *flags], standalone_mode=False
        )

    return run


@pytest.mark.parametrize(
    "options", [{}, ODD, ODD | {"per_channel": True}], ids=["usual", "odd", "per channel"]
)
def test_the_bundle_gives_the_plain_models_scores(run_import, options):
    source = plain(**options)
    torch.save(source.state_dict() | {"auxiliary.network.0.weight": torch.ones(64, 64)}, "dien.pt")
    run_import("dien.pt", "--ids-are-rows", "--history-length", str(STEPS))
    for engine in ("onnx", "fused"):
        model = Model.load("models/dien", engine=engine, device="cpu")
        for length in (0, 1, 2, STEPS - 1, STEPS, STEPS + 1):
            expected = plain_scores(source, length % 3, CANDIDATES, HISTORY[:length])
            assert np.ptp(expected) > 0.05
            scores = model.score(length % 3, CANDIDATES, history=HISTORY[:length])
            np.testing.assert_allclose(scores, expected, rtol=0, atol=1e-5)
    assert ("attend" in model.manifest.kernel) == ("per_channel" not in options)
    assert (model.manifest.labels, model.manifest.popularity_prior) == ("imported", False)
    assert "0" not in model.catalogue.vocabulary.ids


def test_safetensors_and_vocabulary_files(run_import):
    source = plain(**ODD)
    save_file(source.state_dict(), "dien.safetensors")
    Path("items.txt").write_text("\r\n".join(["<pad>", *ITEM_IDS, ""]), encoding="utf-8-sig")
    Path("users.txt").write_text("\n".join(USER_IDS))
    run_import(
        "dien.safetensors", "--item-vocabulary", "items.txt", "--user-vocabulary", "users.txt", "--name", "a"
    )
    model = Model.load("models/a", engine="onnx")
    scores = model.score("007", ["i9", "i1"], history=["i4", "i2"])
    np.testing.assert_allclose(scores, plain_scores(source, 2, [9, 1], [4, 2]), atol=1e-5)
    assert model.rule.length == 100


def prefixed(prefix, weights):
    return {prefix + name: tensor for name, tensor in weights.items()}


@pytest.mark.parametrize(
    "wrap",
    [
        lambda weights: {
            "state_dict": prefixed("net.", weights) | {"loss.weight": torch.ones(1)},
            "epoch": 3,
        },
        lambda weights: {"model_state_dict": weights, "optimizer_state_dict": {"state": {}}},
        lambda weights: {"model": prefixed("_orig_mod.module.", weights)},
        lambda weights: prefixed("module.", weights),
        lambda weights: {name: tensor.half() for name, tensor in weights.items()},
        lambda weights: {name: tensor.double() for name, tensor in weights.items()},
    ],
)
def test_the_usual_wrappings_change_nothing(wrap):
    source = plain(**ODD).half().float()
    scorer = scorer_from_plain(wrap(source.state_dict()), ITEM_IDS, USER_IDS)
    scores = scorer.score("bob", ITEM_IDS, ["i3", "i8"])
    np.testing.assert_allclose(scores, plain_scores(source, 1, CANDIDATES, [3, 8]), atol=1e-5)


@torch.no_grad()
def test_an_unknown_id_is_the_mean_of_the_real_ones():
    source = plain(**ODD)
    scores = scorer_from_plain(source.state_dict(), ITEM_IDS, USER_IDS).score(
        "who", ["what"], ["i2", "which"]
    )
    source.item_embedding.weight[1] = source.item_embedding.weight[1:].mean(0)
    source.user_embedding.weight[0] = source.user_embedding.weight.mean(0)
    np.testing.assert_allclose(scores, plain_scores(source, 0, [1], [2, 1]), atol=1e-5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"predictor.2.bias": None}, "no tensor predictor.2.bias"),
        ({"user_embedding.weight": None}, "no tensor user_embedding.weight"),
        ({"item_embedding.weight": None}, "named item_embedding.weight, and this has 0"),
        ({"ema.item_embedding.weight": torch.ones(10, 7)}, "this has 2"),
        ({"item_embedding.weight": torch.ones(10)}, "item_embedding.weight must be a matrix"),
        ({"predictor.0.weight": torch.ones(13, 16)}, r"predictor.0.weight .* \[13, 16\].* \[13, 15\]"),
        ({"attention.network.1.weight": torch.ones(4)}, r"attention.network.1.weight has the shape \[4\]"),
        ({"predictor.6.weight": torch.ones(1, 1)}, "no place for predictor.6.weight"),
    ],
)
def test_a_tensor_that_does_not_fit_is_named(change, message):
    weights = {
        name: tensor for name, tensor in (plain(**ODD).state_dict() | change).items() if tensor is not None
    }
    with pytest.raises(UserError, match=message):
        scorer_from_plain(weights, None, None)


@pytest.mark.parametrize(
    ("items", "users", "message"),
    [
        (ITEM_IDS[1:], USER_IDS, "item vocabulary has 8 lines.* 10 rows"),
        (["<PAD>", *ITEM_IDS[1:]], USER_IDS, "item vocabulary has 9 lines"),
        (ITEM_IDS, ["user_id", *USER_IDS], "user vocabulary has 4 lines.* 3 rows"),
        (["pad", *ITEM_IDS[:-1], "i2"], USER_IDS, "'i2' on lines 3 and 10"),
        (ITEM_IDS, ["ann", "", "bob"], "user vocabulary, line 2"),
        (ITEM_IDS, ["ann", "bob", "é" * 65], "line 3: an id is 1 to 128 bytes"),
    ],
)
def test_a_vocabulary_that_does_not_fit_is_explained(items, users, message):
    with pytest.raises(UserError, match=message):
        scorer_from_plain(plain(**ODD).state_dict(), items, users)


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_vocabularies_are_read_as_people_save_them(tmp_path, ending, encoding):
    path = tmp_path / "ids.txt"
    path.write_bytes(ending.join(["", "007 ", "é, b", "a\u2028b", "", ""]).encode(encoding))
    assert read_ids(path) == ["", "007", "é, b", "a\u2028b"]


class Tripwire:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("code.pt --ids-are-rows", "code is never unpickled"),
        ("nan.pt --ids-are-rows", "not finite"),
        ("absent.pt --ids-are-rows", "cannot read absent.pt"),
        ("cut.safetensors --ids-are-rows", "as safetensors"),
        ("dien.pt --ids-are-rows --history-length 0", "history_length cannot be 0"),
        ("dien.pt", "Give either"),
        ("dien.pt --item-vocabulary wide.txt", "Give either"),
        ("dien.pt --item-vocabulary wide.txt --ids-are-rows", "Give either"),
        ("dien.pt --item-vocabulary wide.txt --user-vocabulary wide.txt", "wide.txt is not UTF-8"),
        ("dien.pt --item-vocabulary absent.txt --user-vocabulary wide.txt", "cannot read absent.txt"),
    ],
)
def test_a_bad_command_publishes_nothing(run_import, arguments, message):
    weights = plain(**ODD).state_dict()
    torch.save(weights, "dien.pt")
    torch.save(weights | {"hook": Tripwire()}, "code.pt")
    torch.save(weights | {"predictor.4.bias": torch.tensor([np.nan])}, "nan.pt")
    Path("cut.safetensors").write_bytes(b"\x10\0\0\0")
    Path("wide.txt").write_text("a", encoding="utf-16")
    with pytest.raises(UserError, match=message):
        run_import(*arguments.split())
    assert not Path("models").exists()
    assert not Path("unpickled").exists()


def test_the_plain_model_exports_to_onnx_for_any_number_of_rows():
    source, graph = plain(**ODD), io.BytesIO()
    names = ["user", "history", "length", "candidate"]
    with warnings.catch_warnings(action="ignore"):
        axes = {name: {0: "N"} for name in names}
        example = tuple(rows(0, [1, 2], HISTORY))
        torch.onnx.export(source, example, graph, input_names=names, dynamic_axes=axes, dynamo=False)
    request = rows(1, CANDIDATES, HISTORY[:5])
    [logits] = Graph(graph.getvalue())(
        {name: row.numpy() for name, row in zip(names, request, strict=True)}
    ).values()
    np.testing.assert_allclose(logits, source(*request).detach(), atol=1e-4)
