"""What a server keeps of the items that were deleted."""

from penchant.records.history import Item
from support.apps import client_of, make_app, running
from support.servers import eventually
from support.stores import BlockingStore


def test_a_server_frees_the_rows_of_deleted_items_and_still_keeps_them_out(models, store_url, tmp_path):
    ids = [f"old-{at}" for at in range(10_500)]
    app = make_app(models, tmp_path, store=store_url, poll_interval=0.02, engine="onnx")
    with BlockingStore(store_url, timeout=30) as store, running(app) as server:
        client, serving = client_of(server), app.state.service.registry.serving

        def rows():
            return {len(loaded.model.catalogue.vocabulary.ids) for loaded in serving.values()}

        store.put_items([Item(item, {"sale": True}) for item in [*ids, "kept"]])
        eventually(lambda: rows() == {200 + len(ids) + 1})
        store.put_items([Item.deletion(item) for item in ["i1", *ids]])
        eventually(lambda: max(rows()) < 1000)
        eventually(lambda: client.rank("u1", filter={"sale": True}).items == ["kept"])
        assert client.rank("u1", candidates=["i1", "i2", *ids[::100]]).items == ["i2"]


def test_a_filter_outlives_the_last_item_that_had_its_attribute(models, store_url, tmp_path):
    with BlockingStore(store_url) as store:
        store.put_items([Item("new", {"sale": True}), Item("i1", {"brand": "secret"})])
        for _ in range(2):
            store.put_items([Item.deletion("new"), Item.deletion("i1")])
        assert "secret" not in str(store.item("i1"))
    with running(make_app(models, tmp_path, store=store_url)) as server:
        for wanted in ({"sale": True}, {"brand": "secret"}):
            assert client_of(server).rank("u1", filter=wanted).items == []
