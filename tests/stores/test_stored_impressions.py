"""Samples of impressions, counters and deletions, as they were first stored. They must keep opening."""

import json
import shutil
from pathlib import Path

from redis.crc import key_slot

from penchant.records.history import Activity, Event, Impression
from penchant.signals.counters import CLICKED, EVENTS, FIRST, NEWEST, OVERALL, SHOWN
from penchant.stores.counting import COUNTED
from penchant.stores.deletions import Deletions
from penchant.stores.redis.members import user_keys, user_of_pages
from support.stores import BlockingStore

HERE = Path(__file__).parent
AT = 1_700_000_000_000
PAGE = Impression("u", AT, ["é", "b"], [0, 2], [0.5, 0.25], {"device": "phone"}, "r-1", "dien", 3, 0.9)


def test_the_samples_open_whole(store_url, request):
    if store_url.startswith("sqlite"):
        shutil.copy(HERE / "schema-3.sqlite", store_url.removeprefix("sqlite:///"))
    else:  # each byte is one character of the sample
        for command in json.loads((HERE / "redis-v1-impressions.json").read_text()):
            words = [word.encode("latin-1") for word in command[1:]]
            request.getfixturevalue("shared_redis").client.execute_command(command[0], *words)
    with BlockingStore(store_url) as store:
        assert store.impressions() == [PAGE] and store.add([Event("u", AT, "é", "buy")], [PAGE]) == []
        assert store.activity("u", 9, 9) == (["é"], Activity(["buy"], [AT], ["b", "é"], [AT, AT]))
        ids, records, _ = store.run(store.store.counters.changed(0))
        counts = records[:, [NEWEST, FIRST, SHOWN, CLICKED, EVENTS]].tolist()
        expected = {"é": [AT, AT, 1, 1, 1], "b": [AT, AT, 1, 0, 0], OVERALL: [AT, AT, 2, 1, 1]}
        assert dict(zip(ids, counts, strict=True)) == expected and store.mark(COUNTED)
        store.run((deletions := Deletions(store.store)).follow())
        assert deletions.time_of("gone") > AT and deletions.time_of("u") is None


def test_a_users_keys_share_a_cluster_slot():
    for user_id in ("u", "{a}", "a}", "{}", "é{", "}:{1}:"):
        keys = user_keys("penchant:v1:default:", user_id)
        assert len({key_slot(key.encode()) for key in keys}) == 1 and user_of_pages(keys.pages) == user_id
