"""`--text`, from training to an item that is posted later."""

import json
import shutil
import sys

import numpy as np
import pytest

from penchant import Model
from penchant.records.history import Item
from penchant.signals.units import COLUMNS
from penchant.simulation import GOODS, Shop, write
from penchant_train.data.loading import Sources, load_dataset
from penchant_train.data.signals import SignalLog
from penchant_train.evaluation.replay import ServedModel, Visit, item_ids
from penchant_train.models.scorer import Scorer
from penchant_train.training.pipeline import train
from support.servers import Server, eventually
from support.text_models import write_text_model

SHOP = Shop(users=300, items=120)
CAMPER, GAMER = ["0", "12", "24"], ["7", "19", "31"]
# A server that can import neither torch nor a hub's client, and that notes each text that it encodes.
COUNTING = """
import sys; sys.modules.update(torch=None, transformers=None, huggingface_hub=None)
from penchant.engines.text_encoder import TextEncoder
encode = TextEncoder.__call__
TextEncoder.__call__ = lambda self, text: print("encoding", text, file=sys.stderr) or encode(self, text)
from penchant.cli import main; main()
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """With a model that knows the items by two columns of text, and by no category."""
    folder, catalogue = tmp_path_factory.mktemp("text"), SHOP.catalogue()
    catalogue["about"] = catalogue.pop("category")
    events, items = write(folder / "events.csv", SHOP.events(8000)), write(folder / "items.csv", catalogue)
    words = write_text_model(folder / "words", [*catalogue["title"], *GOODS])
    shutil.copytree(words, folder / "gone")
    sources = Sources(events, items, text=["Title", "about"], text_model=str(folder / "gone"))
    train(sources, "dien", folder / "models", device="cpu", epochs=3, history_length=10)
    shutil.rmtree(folder / "gone")
    return folder


@pytest.fixture
def model(folder):
    return Model.load(folder / "models/dien", device="cpu")


def vector(model, item):
    return model.catalogue.text.take(model.catalogue.vocabulary.rows([item]))[0]


def test_a_new_item_goes_to_the_users_and_items_that_its_text_suits(model):
    model.update_items(
        [
            Item("tent", {"title": "Tent", "about": "Camping"}),
            Item("dice", {"title": "Dice Cup", "about": "Games"}),
        ]
    )
    camper, gamer = (model.score("u", ["tent", "dice"], history=history) for history in (CAMPER, GAMER))
    assert camper[0] > camper[1] and gamer[1] > gamer[0]
    [nearest], _ = model.similar(["tent"], 1)
    assert model.catalogue.attributes(nearest)["title"].endswith("Tent")


def test_an_items_vector_follows_its_text(model):
    first, second = (model.catalogue.attributes(item) for item in "01")
    trained, texts = vector(model, "0"), ("title", "about")
    model.update_items([Item("0", {name: second[name] for name in texts})])
    assert vector(model, "0") == pytest.approx(vector(model, "1"), abs=1e-6)
    model.update_items([Item("0", dict.fromkeys(texts)), Item("long", {"about": "Camping " * 100_000})])
    assert not vector(model, "0").any() and np.isfinite(model.score("u", ["0"], history=["0"])).all()
    assert np.linalg.norm(vector(model, "long")) == pytest.approx(1, abs=0.01)
    model.update_items([Item("0", {name: first[name] for name in texts})])
    assert (vector(model, "0") == trained).all()


def test_the_served_signals_are_trainings(model, folder):
    scorer = Scorer.load(next((folder / "models/dien").glob("*/1.pt")))
    log = load_dataset(Sources(folder / "events.csv", folder / "items.csv"))
    log.items, rows = scorer.items, np.arange(0, 8000, 400)
    trained = SignalLog(log, scorer.card, scorer.categories).signals(
        rows, log.item[rows, None].astype(np.int64)
    )[:, 0]
    served = ServedModel(model, log)
    for row, expected in zip(rows, trained[:, COLUMNS["text"]], strict=True):
        query = served.query(Visit.of(log, row), [item_ids(log)[log.item[row]]])
        query.explain = True
        assert model.answer(query).signals[0, COLUMNS["text"]] == pytest.approx(
            expected, abs=1e-5, nan_ok=True
        )
    assert np.isfinite(trained[:, COLUMNS["text"]]).mean() > 0.8


def test_a_posted_item_is_embedded_once_among_servers_and_restarts(model, folder, tmp_path):
    def start():
        command, store = (sys.executable, "-c", COUNTING, "serve"), f"sqlite:///{tmp_path}/store.db"
        return Server(folder / "models", tmp_path, command=command, store=store, poll_interval=0.05)

    def knows(server, title):
        model.update_items([Item("new", {"title": title})])
        request = {"user_id": "u", "candidates": ["new"], "history": CAMPER}
        return server.post("/v1/score", **request)["scores"] == pytest.approx(
            model.score(**request), abs=1e-5
        )

    with start() as first, start() as second:
        for title in ("Sturdy Tent", "Jigsaw"):
            first.post("/v1/items", items=[{"item_id": "new", "title": title}])
            eventually(lambda: knows(first, title) and knows(second, title))  # noqa: B023
        assert first.http.get("/v1/items/new").json() == {
            "item_id": "new",
            "available": True,
            "title": "Jigsaw",
        }
    with start() as third:
        assert knows(third, "Jigsaw")
    assert "".join(server.log for server in (first, second, third)).count("encoding") == 2


def test_a_warm_start_keeps_the_encoder_and_reads_new_titles(penchant, model, folder, tmp_path):
    shutil.copytree(folder / "models", tmp_path / "models")
    twin = {name: model.catalogue.attributes("5")[name] for name in ("title", "about")}
    (tmp_path / "new.jsonl").write_text(json.dumps({"item_id": "twin", **twin}) + '\n{"item_id": "5"}\n')
    line = f"train --from models/dien --events {folder}/events.csv --items new.jsonl --force"
    later = Model.load(penchant(line).json["bundle"], device="cpu")
    assert later.manifest.text == model.manifest.text
    assert (vector(later, "twin") == vector(model, "5")).all() and vector(later, "5").any()
    assert "--text differs" in penchant(f"{line} --text title").err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--text colour", "--text colour: there is no such column"),
        ("--text blank", "blank for every item"),
        ("--text title --text-model ./nowhere", "./nowhere: there is no such folder"),
        ("--text title --text-model .", "neither model.safetensors nor an ONNX graph"),
        ("--text-model .", "--text-model needs --text"),
    ],
)
def test_a_wrong_flag_gets_a_plain_error(penchant, folder, tmp_path, flags, message):
    (tmp_path / "items.csv").write_text("item_id,title,blank\n0,Tent,\n")
    outcome = penchant(f"train --model lr --events {folder}/events.csv --items items.csv --out out {flags}")
    assert outcome.code == 2 and message in outcome.err


def test_without_the_extra_a_model_says_what_to_install(folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(ValueError, match=r"pip install '\.\[text\]'"):
        Model.load(folder / "models/dien", device="cpu")


def test_train_suggests_the_flag_where_items_have_titles(penchant, folder):
    line = f"train --model lr --no-signals --epochs 1 --events {folder}/events.csv --out out --force"
    assert "--text title" in penchant(f"{line} --items {folder}/items.csv").err


@pytest.mark.slow
def test_a_model_from_the_hub_reads_other_languages(penchant, folder):
    name = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
    line = f"train --model lr --no-signals --epochs 1 --events {folder}/events.csv --items {folder}/items.csv"
    model = Model.load(
        penchant(f"{line} --out out --text title --text-model {name}").json["bundle"], device="cpu"
    )
    model.update_items([Item("new", {"title": "Fahrradhelm"})])
    [nearest], _ = model.similar(["new"], 1)
    assert model.catalogue.attributes(nearest)["title"].endswith("Helmet")
