"""What both stores promise."""

import asyncio
import time

import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from penchant.bundles.steps import tie_ranks
from penchant.errors import UserError
from penchant.records.history import Event, HistoryRule, Impression, Item
from penchant.stores import StoreOptions, check_timestamp, open_store
from support.redis_servers import wait_until
from support.stores import BlockingStore, history_of

# Few letters make ties and prefixes common. U+FFFF and the emoji sort differently in UTF-16.
ids = st.text('a\x01 :"\\\r\né\uffff😀', min_size=1, max_size=3)
times = st.sampled_from([-(10**12), -1, 0, 9, 10, 1_700_000_000_000, 1_700_000_000_001])
behaviors = st.sampled_from(["", "buy", "b", "pv"])
logs = st.lists(st.builds(Event, st.just("u"), times, ids, behaviors, st.none(), st.none()), max_size=40)
rules = st.builds(HistoryRule, st.integers(0, 6), st.none() | st.lists(behaviors, max_size=2).map(tuple))


@pytest.fixture
def store(store_url):
    with BlockingStore(store_url) as store:
        yield store


def clicks(user_id, count):
    return [Event(user_id, number, f"i{number}") for number in range(count)]


@pytest.mark.parametrize("keep_events", [None, 7])
def test_reads_follow_the_history_rule(store_url, keep_events):
    with BlockingStore(store_url, look_back=20, keep_events=keep_events) as store:

        @settings(max_examples=80, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
        @given(logs, logs, rules)
        @example([Event("u", 0, "a\x01"), Event("u", 0, "a", "pv"), Event("u", 0, "a")], [], HistoryRule(3))
        def check(first, second, rule):
            store.delete_user("u")
            for events in (first, second, first):
                store.add(events)
            stored = sorted(set(first + second))[-(keep_events or 1000) :]
            kept = [event.item_id for event in stored[-20:] if rule.keeps(event.behavior)]
            assert store.history("u", rule) == kept[max(len(kept) - rule.length, 0) :]
            assert store.events("u") == stored[-20:]
            assert store.events("u", 3) == stored[-3:]
            assert store.everything() == stored

        check()


def test_a_rare_behaviour_is_found_as_far_back_as_the_look_back_limit(store):
    buys = {0, 1999, 2000, 7000}
    store.add([Event("u", n, f"i{n}", "buy" if n in buys else "pv") for n in range(12_000)])
    assert store.history("u", HistoryRule(50, ("buy",))) == ["i2000", "i7000"]
    assert store.history("u", HistoryRule(2)) == ["i11998", "i11999"]
    assert len(store.everything()) == 12_000


def test_appended_events_follow_each_other_whichever_process_sends_them(store_url, store):
    sent = [Event(user_id, 0, item_id) for item_id in "cbaaa" * 200 for user_id in ("u", "v")]
    started = time.time() * 1000
    with BlockingStore(store_url) as other:
        for writer in (store, other, store):
            writer.append(sent)
    for user_id in ("u", "v"):
        events = store.events(user_id)
        assert "".join(event.item_id for event in events) == "cbaaa" * 600
        assert started - 1 <= events[0].timestamp <= time.time() * 1000


def test_every_fact_of_an_event_and_a_page_comes_back(store):
    odd = 'é \x01"😀'
    page = Impression(
        "u", -5, [odd, "b"], [3, None], [0.1, 0.25], {odd: "\0"}, odd, "dien", 3, 0.9, "hash", "t", "a"
    )
    page = page._replace(
        predicts="buy", goals={"like": [0.5, 1]}, features={"bid": ["2", None]}, explored={"b": 0.2}
    )
    events = [
        Event("u", 1, "a", "", odd),
        Event("u", 2, "a", "buy", None, -0.1),
        Event("u", 3, "a", "", "r", 0),
    ]
    for _ in range(2):  # and a retry that says less changes nothing
        store.add(events, [page, bare := Impression("u", 7, ["a"])])
        store.add([Event(*event[:4]) for event in events])
    assert (store.events("u"), store.everything(), store.impressions()) == (events, events, [page, bare])
    assert store.activity("u", 9, 9) == (
        ["a"] * 3,
        (["", "buy", ""], [1, 2, 3], [odd, "b", "a"], [-5, -5, 7]),
    )


@pytest.mark.parametrize("size", [1, 7, 300])
def test_the_newest_items_shown_are_read_whatever_a_pages_size(store, size):
    store.add([], [Impression("u", at, [f"{at}-{n}" for n in range(size)]) for at in range(300)])
    shown = [f"{at}-{n}" for at in range(300) for n in range(size)]
    if size > 256:  # of one page, those that training reads
        shown = sorted(shown[-size:], key=lambda item: tie_ranks([item])[0])
    assert store.activity("u", 9, 256)[1].shown == shown[-256:]


def test_an_empty_store(store):
    store.ping()
    store.expire()
    store.add([])
    store.put_items([])
    store.delete_user("nobody")
    assert store.history("nobody", HistoryRule(5)) == store.events("nobody") == []
    assert store.sample_users(3) == store.everything() == store.changed_items(None)[0] == []


def test_users_with_odd_ids_stay_apart(store):
    users = ["a", "A", "a ", "a*", "{a}", "a/b", "007", "7", "'; --", "😀", "{catalogue}:items"]
    store.add([Event(user, 1, user) for user in users])
    store.put_items([Item("a", {})])
    store.delete_user(users.pop(0))
    assert [store.history(user, HistoryRule(5)) for user in users] == [[user] for user in users]
    assert store.events("a") == []
    assert store.sample_users(100) == sorted(users)
    assert len(store.sample_users(3)) == 3


def test_concurrent_callers_each_get_their_own_answer(store):
    async def write_then_read(user):
        await store.store.add([Event(user, 1, user)])
        return await history_of(store.store, user, HistoryRule(5))

    async def crowd():
        return await asyncio.gather(*(write_then_read(str(n)) for n in range(200)))

    assert store.run(crowd()) == [[str(n)] for n in range(200)]


def test_namespaces_share_nothing(store_url):
    with BlockingStore(store_url, namespace="a") as ours, BlockingStore(store_url, namespace="a.b") as theirs:
        ours.add(clicks("u", 2))
        ours.put_items([Item("i", {})])
        assert theirs.events("u") == theirs.sample_users(5) == theirs.everything() == []
        assert theirs.changed_items(None)[0] == []
        theirs.delete_user("u")
        assert ours.events("u") == clicks("u", 2)


def test_idle_users_expire_whoever_wrote_them(store_url, store):
    with BlockingStore(store_url, expire_idle_seconds=0.05) as expiring:
        expiring.add(clicks("ours", 2))
        store.add(clicks("theirs", 2))
        wait_until(lambda: expiring.expire() or not store.everything())
    assert store.sample_users(5) == []


def test_idleness_counts_from_the_write_and_not_from_the_timestamp(store_url):
    with BlockingStore(store_url, expire_idle_seconds=3600) as store:
        store.add(clicks("u", 2))
        store.expire()
        assert store.events("u") == clicks("u", 2)


def test_items_merge_and_keep_their_values_exactly(store):
    exact = {"price": 0.1 + 0.2, "code": 2**53 + 1, "tags": [], "new": False, 'a/é"': "\\\n😀"}
    store.put_items([Item("a", {"category": "hats", "title": "Hat", **exact}), Item("b", {}, False)])
    store.put_items([Item("a", {"category": "caps"}), Item("a", {"title": None}), Item("b", {"tags": ["x"]})])
    assert store.catch_up()[0] == {
        "a": Item("a", {"category": "caps", "title": None, **exact}),
        "b": Item("b", {"tags": ["x"]}, False),
    }


def test_availability_is_unset_until_a_change_sets_it(store):
    for change, expected in ((None, None), (True, True), (None, True), (False, False), (None, False)):
        store.put_items([Item("a", {"title": str(expected)}, change)])
        assert store.catch_up()[0]["a"].available is expected


@pytest.mark.parametrize("others", [1, 450])
def test_a_merge_past_the_attribute_limit_stores_nothing(store, others):
    full = Item("full", {str(n): n for n in range(256)})
    store.put_items([full])
    with pytest.raises(UserError, match=r"'full'.* 256 attributes"):
        store.put_items([*(Item(f"i{n}", {}) for n in range(others)), Item("full", {"one more": 1})])
    assert store.catch_up()[0] == {"full": full}
    store.put_items([Item("full", {"0": "changed"})])


def test_a_wide_file_can_be_loaded_and_updated(store):
    store.put_items([Item("wide", {str(n): n for n in range(300)})])
    store.put_items([Item("wide", {"0": "changed"})])
    assert store.catch_up()[0]["wide"].attributes["0"] == "changed"


def test_large_items_come_in_pages_of_bounded_size(store):
    items = [Item(f"i{n}", {"text": "x" * 100_000}) for n in range(40)]
    store.put_items(items)
    assert len(store.changed_items(None)[0]) == 11
    assert list(store.catch_up()[0].values()) == items


def test_a_cursor_gives_only_what_changed(store):
    items = [Item(f"i{n}", {"n": n}, True) for n in range(2500)]
    store.put_items(items)
    changed, cursor = store.catch_up()
    assert list(changed.values()) == items
    store.put_items([*items[:10], Item("i3", {}, False)])
    changed, cursor = store.catch_up(cursor)
    assert changed == {"i3": Item("i3", {"n": 3}, False)}
    assert store.changed_items(cursor) == ([], cursor)


def test_a_cursor_from_a_later_state_of_the_store_starts_again(store_url, store):
    """Two namespaces stand for one store, before and after it is restored or emptied."""
    store.put_items([Item("a", {"v": "old"}), Item("b", {"v": "old"})])
    with BlockingStore(store_url, namespace="lost") as lost:
        lost.put_items([Item("a", {"v": "new"})])
        _, cursor = lost.catch_up()
    store.put_items([Item("c", {})])
    assert list(store.catch_up(cursor)[0]) == ["a", "b", "c"]

    with BlockingStore(store_url, namespace="emptied") as emptied:
        changed, cursor = emptied.catch_up(cursor)
        emptied.put_items([Item("d", {})])
        assert (changed, list(emptied.catch_up(cursor)[0])) == ({}, ["d"])


def test_a_timestamp_far_in_the_future_is_refused():
    now = int(time.time() * 1000)
    check_timestamp(now + 14 * 3600 * 1000)
    with pytest.raises(UserError, match="in the future"):
        check_timestamp(now + 25 * 3600 * 1000)


@pytest.mark.parametrize(
    "option",
    [
        {"namespace": "a:user"},
        {"namespace": "*"},
        {"namespace": ""},
        {"keep_events": 0},
        {"expire_idle_seconds": -1},
        {"timeout": float("nan")},
    ],
    ids=str,
)
def test_bad_options_are_refused_by_name(option):
    with pytest.raises(UserError, match=next(iter(option))):
        StoreOptions(**option)


def test_the_default_store_comes_from_the_environment_else_this_folder(tmp_path, monkeypatch, redis_url):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PENCHANT_STORE", redis_url)
    assert open_store(None).description == redis_url
    monkeypatch.delenv("PENCHANT_STORE")
    with BlockingStore(None) as default:
        assert default.store.description == f"sqlite:///{tmp_path}/penchant.db"
