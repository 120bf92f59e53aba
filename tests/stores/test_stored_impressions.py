"""Samples of impressions, counters and deletions, as they were first stored. They must keep opening."""

import json
import shutil
from pathlib import Path

import pytest
from redis.crc import key_slot

from penchant.records.history import Activity, Impression
from penchant.signals.counters import CLICKED, EVENTS, FIRST, NEWEST, OVERALL, SHOWN
from penchant.stores.encoding import is_format_1
from penchant.stores.redis.keys import UserKeys
from penchant.system.hashing import keys_of
from support.stores import BlockingStore

HERE = Path(__file__).parent
AT = 1_700_000_000_000
PAGE = Impression("u", AT, ["é", "b"], [0, 2], [0.5, 0.25], {"device": "phone"}, "r-1", "dien", 3, 0.9)


@pytest.mark.parametrize("samples", [("schema-3", "redis-v1-impressions"), ("schema-4", "redis-v1-ledger")])
def test_the_samples_open_whole(store_url, shared_redis, samples):
    if store_url.startswith("sqlite"):
        shutil.copy(HERE / f"{samples[0]}.sqlite", store_url.removeprefix("sqlite:///"))
    else:  # each byte is one character of the sample
        for command in json.loads((HERE / f"{samples[1]}.json").read_text()):
            shared_redis.client.execute_command(command[0], *(word.encode("latin-1") for word in command[1:]))
    with BlockingStore(store_url) as store:
        counting = store.counting()
        for _ in range(2):  # the first count writes an older page anew
            assert store.impressions() == [PAGE]
            assert store.activity("u", 9, 9) == (["é"], Activity(["buy"], [AT], ["é", "b"], [AT, AT]))
            store.run(counting.catch_up())
            records = counting.follower.counters.take(keys_of(["é", "b", OVERALL]))
            counts = records[:, [NEWEST, FIRST, SHOWN, CLICKED, EVENTS]].tolist()
            assert counts == [[AT, AT, 1, 1, 1], [AT, AT, 1, 0, 0], [AT, AT, 2, 1, 1]]
        assert not any(map(is_format_1, store.pages_at("u", AT)))
        store.run((deletions := counting.users.deletions).follow())
        assert deletions.time_of("gone") > AT and deletions.time_of("u") is None
    if store_url.startswith("redis"):
        assert not shared_redis.client.keys("*:shown:*") + shared_redis.client.keys("*{counters}*")


def test_a_users_keys_share_a_cluster_slot():
    keys = UserKeys("penchant:v1:default:")
    for user_id in ("u", "{a}", "a}", "{}", "é{", "}:{1}:"):
        own = keys.events(user_id), keys.pages(user_id)
        assert len({key_slot(key.encode()) for key in own}) == 1 and set(map(keys.user_of, own)) == {user_id}
