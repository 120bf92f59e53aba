"""Filters, similar items, and reading and deleting an item, over HTTP and on both stores."""

import pytest

from penchant import Model
from penchant.client import RequestRefused
from support.apps import client_of, make_app, running
from support.servers import eventually


@pytest.fixture
def shop(models, store_url, tmp_path):
    app = make_app(models, tmp_path, store=store_url, poll_interval=0.02, shortlist=20, engine="onnx")
    with running(app) as server:
        yield client_of(server)


def refusal(call, *arguments, **keywords):
    with pytest.raises(RequestRefused) as caught:
        call(*arguments, **keywords)
    return caught.value.status, str(caught.value)


def test_a_filter_still_returns_k_and_the_reply_names_a_shortlist(shop):
    whole, page = shop.rank("u1", 5), shop.rank("u1", 5, filter={"category": ["c1", "c2"]})
    assert (whole.shortlist, page.shortlist, shop.rank("u1", model="rtcn").shortlist) == (20, None, None)
    assert len(page.items) == 5 and {int(item[1:]) % 5 for item in page.items} <= {1, 2}
    for wrong in ({"colour": "red"}, {"category": {"min": "a"}}):
        status, message = refusal(shop.rank, "u1", filter=wrong)
        assert status == 422 and message.startswith(f"filter.{min(wrong)}: ")


def test_an_item_is_read_deleted_and_posted_again(shop):
    def listed():
        return shop.rank("u1", 999).items

    odd = "a/b?c"
    assert shop.item("i1") == {"item_id": "i1", "available": True, "category": "c1"}
    assert refusal(shop.item, odd)[0] == 404
    shop.put_items([{"item_id": "i1", "Brand": "b", "category": None}, {"item_id": odd, "tags": ["x"]}])
    assert shop.item("i1") == {"item_id": "i1", "available": True, "brand": "b"}
    assert shop.item(odd) == {"item_id": odd, "available": True, "tags": ["x"]}
    for item in ("i1", odd, "i1"):
        shop.delete_item(item)
        assert refusal(shop.item, item)[0] == 404
    eventually(lambda: "i1" not in listed() and odd not in listed())
    changes = [{"item_id": item, "price": 3} for item in ("i1", "i2", odd)]
    reply = shop.send("POST", "v1/items", {"items": changes}).json()
    assert reply == {"accepted": 1, "still_deleted": ["i1", odd]} and refusal(shop.item, "i1")[0] == 404
    shop.put_items([{"item_id": "i1", "size": 2, "available": True}])
    assert shop.item("i1") == {"item_id": "i1", "available": True, "category": "c1", "size": 2}
    eventually(lambda: "i1" in listed())
    assert shop.rank("u1", filter={"size": 2}).items == ["i1"]


def test_similar_items_are_filtered_and_are_the_models(shop, models):
    asked = {"exclude": ["i6"], "filter": {"category": "c1"}}
    reply = shop.similar(["i1", "never"], 5, **asked)
    assert reply.items == Model.load(models / "dien").similar(["i1"], 5, **asked)[0]
    assert len(reply.scores) == 5 and reply.unknown_items == ["never"]
    assert set(reply.items) <= {f"i{item}" for item in range(11, 200, 5)}
    assert refusal(shop.similar, []) == (422, "item_ids: name at least one item")
    assert refusal(shop.similar, ["never"], filter={"colour": "red"})[0] == 422
