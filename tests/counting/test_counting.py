"""Whatever happens to a store, its counters end as those that its rows give."""

import asyncio
import random
import re
import time
import zlib
from contextlib import AsyncExitStack, suppress
from pathlib import Path

import numpy as np
import pytest

from penchant.counting import follower, owner, snapshots
from penchant.counting.pipeline import Counting
from penchant.errors import StoreUnavailable
from penchant.records.feedback import DAY, HOUR, MINUTE, FeedbackRule
from penchant.records.history import Event, Impression
from penchant.serving.recorder import Recorder
from penchant.signals.counters import (
    CLICKED,
    EVENTS,
    HALF_LIVES,
    NEWEST,
    OVERALL,
    SHOWN,
    SPANS,
    ItemCounters,
    series_keys,
    sums_of,
)
from penchant.signals.credits import LogRows, credits_of
from penchant.stores import StoreOptions, open_store
from penchant.stores.ledger import SHARES, deltas_queue, marks_queue, share_of
from penchant.stores.reading import events_of
from penchant.stores.redis.client import RedisClient
from penchant.system.hashing import keys_of
from support.redis_groups import cluster

START = 1_772_366_400_000
ITEMS = [f"i{number}" for number in range(6)]
BEHAVIORS = ["", "click", "buy", "dislike"]
KEY = "penchant:v1:default:user:"


class Site:
    """A server's part in counting, without its chores, so that a test says when they happen."""

    def __init__(self, url, **options):
        self.store = open_store(url, StoreOptions(**{"timeout": 20} | options))
        self.counting = Counting(self.store)
        self.recorder = Recorder(self.store, self.counting)

    async def write(self, *rows):
        await self.recorder.add_impressions([row for row in rows if isinstance(row, Impression)])
        await self.recorder.add_events([row for row in rows if isinstance(row, Event)], [])

    async def counts(self, item, behavior=None, at=START):
        """Shown, clicked and events, by the longest half-life."""
        await self.counting.catch_up()
        keys = keys_of([item]) if behavior is None else series_keys(keys_of([item]), keys_of([behavior]))
        [sums] = as_of(self.counting.follower.counters.take(keys), at)
        return pytest.approx(sums[SPANS - 1 :: SPANS].tolist(), rel=0.01, abs=1e-6)

    async def items_of(self, user_id):
        return [event.item_id for event in await events_of(self.store, user_id)]

    async def close(self):
        await self.counting.close()
        await self.store.close()


def as_of(records, moment):
    """The sums, brought to one moment."""
    ages = np.where(np.isfinite(records[:, NEWEST]), moment - records[:, NEWEST], 0)
    with np.errstate(over="ignore", invalid="ignore"):
        return records[:, SHOWN:] * np.exp2(-ages[:, None] / np.tile(list(HALF_LIVES.values()), 3))


def on_two_sites(url, scenario, **options):
    async def run():
        async with AsyncExitStack() as stack:
            sites = [Site(url, **options) for _ in range(2)]
            for site in sites:
                stack.push_async_callback(site.close)
                await site.counting.catch_up()
            await scenario(*sites)

    asyncio.run(run())


def counters_of(rows, rule):
    """As training works them out, from each distinct showing and event."""
    showings = {}
    for page in sorted((row for row in rows if isinstance(row, Impression)), key=lambda row: row.timestamp):
        for place, item in enumerate(page.items):
            row = page.user_id, item, page.timestamp, None, page.request_id
            showings.setdefault((page.user_id, item, place, page.request_id or page.timestamp), row)
    events = {row[:4]: (row[0], row[2], row[1], row[3], row[4]) for row in rows if isinstance(row, Event)}
    users, items, times, behaviors, requests = zip(*showings.values(), *events.values(), strict=True)

    def keys(texts):
        return np.array([0 if text is None else keys_of([text])[0] for text in texts], np.int64)

    users = np.unique(users, return_inverse=True)[1]
    log = LogRows(users, keys(items), np.array(times), keys(behaviors), keys(requests))
    (counters := ItemCounters()).add(*sums_of(credits_of(log, rule).credits))
    return counters


async def anything_in_any_order(sites, seed, steps):
    draw, sent, truth, fates = random.Random(seed), [], [], {}
    users = [f"u{number}" for number in range(9)] + ["{u}"]

    def stays_as(row):
        """Every row is from the past, so a merge or a deletion covers those that come after it too."""
        user_id = row.user_id
        while user_id in fates:
            user_id = fates[user_id]
        return user_id and row._replace(user_id=user_id)

    def new_row():
        user_id, at = (
            draw.choice(users),
            START + draw.randrange(40) * draw.choice([500, 10 * MINUTE, DAY // 2]),
        )
        if draw.random() < 0.5:
            items = draw.sample(ITEMS, 3)
            # A named page has a time of its own, since nothing orders the pages of one time.
            named = Impression(user_id, at + 1 + len(sent), items, request_id=f"{items}")
            return draw.choice([Impression(user_id, at, items), named])
        pages = [row for row in sent if isinstance(row, Impression) and row.user_id == user_id]
        if not pages or draw.random() < 0.2:
            return Event(user_id, at + 7, draw.choice(ITEMS), draw.choice(BEHAVIORS))
        page, delay = (
            draw.choice(pages),
            draw.choice([-900, 0, MINUTE, HOUR, 2 * DAY]) + len(sent) * (len(sent) % 2),
        )
        named = page.request_id if len(sent) % 2 else None
        return Event(user_id, page.timestamp + delay, draw.choice(page.items), draw.choice(BEHAVIORS), named)

    async def killed(work):
        task = asyncio.create_task(work)
        for _ in range(draw.randrange(60)):
            await asyncio.sleep(0)
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task

    for _ in range(steps):
        site, living = draw.choice(sites), [user_id for user_id in users if user_id not in fates]
        acts = {"write": 60, "retry": 15, "count": 10, "kill": 10, "merge": 2, "delete": 1, "recount": 1}
        [act] = draw.choices([*acts, "load"], [*acts.values(), 1])
        if act == "write" or not sent:
            sent.append(new_row())
            truth.append(sent[-1])
            await site.write(sent[-1])
        elif act == "retry":
            await asyncio.gather(site.write(draw.choice(sent)), draw.choice(sites).counting.count_all())
        elif act == "count":
            await asyncio.gather(*(each.counting.count_all() for each in sites))
        elif act == "kill":
            await killed(site.counting.count_all())
        elif act == "load":
            await killed(site.counting.finish_load(10**6, every_user=False))
        elif act == "recount":
            truth.append(row := new_row())
            await asyncio.gather(site.counting.recount(), sites[0].write(row), sites[1].counting.count_all())
        elif len(living) > 3:
            user_id, account = draw.sample(living, 2)
            fates[user_id] = account if act == "merge" else None
            await asyncio.gather(
                *(
                    each.recorder.merge_users(user_id, account)
                    if act == "merge"
                    else each.recorder.delete_user(user_id)
                    for each in sites
                )
            )

    expected = counters_of(list(filter(None, map(stays_as, truth))), FeedbackRule())
    items = keys_of([*ITEMS, OVERALL])
    keys = np.concatenate([items, *(series_keys(items, behavior) for behavior in keys_of(BEHAVIORS))])
    end = START + 23 * DAY
    wanted = as_of(expected.take(keys), end)
    assert (wanted[:, [CLICKED - SHOWN + SPANS - 1, EVENTS - SHOWN + SPANS - 1]].sum(0) > 1).all()
    for site in sites:
        await site.counting.catch_up()
        np.testing.assert_allclose(as_of(site.counting.follower.counters.take(keys), end), wanted, atol=1e-9)


@pytest.mark.parametrize("seed", range(3))
def test_writes_retries_merges_deletions_recounts_and_deaths_in_any_order(store_url, seed):
    on_two_sites(store_url, lambda *sites: anything_in_any_order(sites, seed, 300))


@pytest.mark.slow
def test_and_so_on_a_cluster(tmp_path):
    with cluster(tmp_path) as servers:
        for seed in range(2):
            on_two_sites(
                servers.url, lambda *sites, n=seed: anything_in_any_order(sites, n, 300), namespace=f"n{seed}"
            )


def test_the_same_deletions_and_merges_at_both_servers_count_once(store_url):
    async def scenario(*sites):
        for number in range(40):
            await sites[0].write(Impression(f"u{number}", START, ["a"]), Event(f"u{number}", START, "a"))
        assert await sites[0].counts("a") == [40, 40, 40]
        await asyncio.gather(*(site.recorder.delete_user(f"u{n}") for n in range(10) for site in sites))
        merges = [site.recorder.merge_users(f"u{n}", f"u{n + 10}") for n in range(10, 20) for site in sites]
        await asyncio.gather(*merges)
        assert [await site.counts("a") for site in sites] == [[20, 20, 20]] * 2

    on_two_sites(store_url, scenario)


def test_a_crawlers_cap_holds_and_its_deletion_takes_all_back(store_url):
    async def scenario(site, other):
        await site.write(Impression("reader", START, ["a"]))
        for start in range(0, 3000, 500):
            moments = [START + 100 * number for number in range(start, start + 500)]
            await site.write(*(Impression("crawler", at, ["a"]) for at in moments))
            await site.write(*(Event("crawler", at + 1, "a") for at in moments))
            assert await other.counts("a") == [4, 3, 3]
        await other.recorder.delete_user("crawler")
        assert await site.counts("a") == [1, 0, 0]

    on_two_sites(store_url, scenario)


def test_a_user_with_very_many_rows_waits_and_holds_up_nobody(store_url, monkeypatch):
    monkeypatch.setattr(owner, "BYTES_A_SECOND", 50)
    neighbour = next(f"u{n}" for n in range(99) if share_of(f"u{n}") == share_of("crawler"))

    async def scenario(site, _):
        await site.write(*(Event("crawler", START + number, "old") for number in range(500)))
        await site.counting.count_own_shares()
        await site.write(Event("crawler", START, "a"), Event(neighbour, START, "a"))
        await site.counting.count_own_shares()
        await site.counting.follower.follow()
        assert site.counting.follower.counters.take(keys_of(["a"]))[0, EVENTS] == 1
        assert await site.counts("a") == [0, 0, 2]

    on_two_sites(store_url, scenario)


def test_a_recount_under_traffic_loses_nothing_and_never_empties_the_counters(store_url):
    async def scenario(site, other):
        await site.write(*(Event(f"old{number}", START, "a") for number in range(600)))
        await site.counting.catch_up()
        recount, written = asyncio.create_task(other.counting.recount()), 600
        while not recount.done() or written < 610:
            await site.write(Event(f"new{written}", START, "a"))
            written += 1
            await site.counting.count_own_shares()
            await site.counting.follower.follow()
            assert 600 <= site.counting.follower.counters.take(keys_of(["a"]))[0, EVENTS] <= written
        assert await recount == 1 and await site.counts("a") == [0, 0, written]

    on_two_sites(store_url, scenario)


def test_a_stream_jobs_events_count_once_and_leave_with_their_user(redis_url, shared_redis, monkeypatch):
    monkeypatch.setattr("penchant.stores.redis.store.SECONDS_BETWEEN_SWEEPS", 0)

    async def scenario(site, _):
        async def swept():
            await site.store.sweep()
            return await site.counts("a")

        await site.write(Impression("shown", START, ["a"]))
        assert await site.counts("a") == [1, 0, 0]
        for user_id in ("shown", "unseen", "idle"):
            shared_redis.client.zadd(KEY + user_id, {f"a\0Click\0{START}": START, "misspelt": 1})
        shared_redis.client.set(KEY + "odd", "not a history")
        await site.store.ledger.mark(["odd"])
        assert await swept() == [1, 1, 3]
        await site.store.sweep()
        assert await site.store.ledger.oldest_marks() == [None] * SHARES
        await site.recorder.delete_user("unseen")
        shared_redis.client.delete(KEY + "idle")
        assert await swept() == [1, 1, 1]

    on_two_sites(redis_url, scenario)


def test_a_stream_job_may_mark_its_users_as_the_manual_says(redis_url, shared_redis):
    page = (Path(__file__).parents[2] / "docs" / "stores.md").read_text(encoding="utf-8")

    async def scenario(site, _):
        names = {"client": shared_redis.client, "zlib": zlib, "user_id": "é", "item_id": "a", "behavior": ""}
        for block in re.findall(
            r"```python\n(.*?)```", page.split("## Write from a stream job")[1], re.DOTALL
        ):
            exec(block, names | {"ms": START})
        assert await site.counts("a") == [0, 0, 1]

    on_two_sites(redis_url, scenario)


def test_a_deleted_user_stays_deleted_whatever_is_retried(store_url, shared_redis):
    async def scenario(site, other):
        ahead = int(time.time() * 1000) + HOUR
        rows = Event("ann", START, "a"), Event("ann", ahead, "a"), Impression("ann", ahead, ["a"])
        await other.write(*rows)
        await other.recorder.add_events([], [Event("ann", 0, "b")])
        await site.counting.catch_up()
        await site.recorder.delete_user("ann")
        await other.write(*rows)
        assert await site.store.whole(["ann"]) == [(b"", [])]
        assert await site.counts("a", at=ahead) == [0, 0, 0]
        assert not shared_redis.client.keys("*:ann")
        await other.recorder.add_events([], [Event("ann", 0, "new")])
        await site.counting.catch_up()
        assert await site.items_of("ann") == ["new"]

    on_two_sites(store_url, scenario)


def test_a_sessions_earlier_rows_and_late_clicks_follow_the_account(store_url):
    async def scenario(site, other):
        now = int(time.time() * 1000)
        rows = Impression("session", now - MINUTE, ["a", "b"]), Event("session", now - 1000, "a")
        await site.write(*rows)
        await site.recorder.merge_users("session", "account")
        await other.write(*rows, Event("session", now + MINUTE, "b"), Event("session", now + MINUTE, "own"))
        assert [await other.counts(item, at=now) for item in "ab"] == [[1, 1, 1]] * 2
        assert [await site.items_of(user_id) for user_id in ("account", "session")] == [["a", "b"], ["own"]]

        await other.recorder.delete_user("account")
        await site.store.add(rows[1:], rows[:1])  # as an older dump does
        assert await site.counts("a", at=now) == [0, 0, 0]
        assert await site.items_of("session") == ["own"] and not await site.store.merges_of(["session"])

    on_two_sites(store_url, scenario)


def test_merges_in_a_circle_end(store_url):
    async def scenario(site, _):
        await site.write(Event("a", START, "x"))
        for session, account in ("ab", "bc", "ca"):
            await site.recorder.merge_users(session, account)
        await site.write(Event("b", START + 1, "y"))
        assert await site.counts("x") == [0, 0, 1] and await site.items_of("a") == ["x", "y"]

    on_two_sites(store_url, scenario)


def test_a_circle_through_an_older_merge_ends_too(store_url):
    async def scenario(site, _):
        await site.write(Event("b", START, "x"))
        for session, account in ("bc", "ab", "ca"):
            await site.recorder.merge_users(session, account)
        assert await site.counts("x") == [0, 0, 1] and await site.items_of("a") == ["x"]

    on_two_sites(store_url, scenario)


def test_opposite_merges_at_once_lose_no_row(store_url, monkeypatch):
    async def scenario(site, other):
        async def remove_late(*rows):
            monkeypatch.undo()
            await other.recorder.merge_users("b", "a")
            await site.store.remove(*rows)

        await site.write(Event("a", START, "x"), Event("b", START + 1, "y"))
        monkeypatch.setattr(site.store, "remove", remove_late)
        await site.recorder.merge_users("a", "b")
        assert await site.counts("x") == [0, 0, 1]
        assert [await site.items_of(user_id) for user_id in "ab"] == [["x", "y"], []]

    on_two_sites(store_url, scenario)


def test_on_a_shared_device_a_retried_row_goes_to_its_own_account(store_url):
    async def scenario(site, _):
        await site.write(first := Event("device", START, "a"))
        for account in "xyxx":
            await asyncio.sleep(0.002)
            await site.recorder.merge_users("device", account)
        await site.write(first)
        assert await site.counts("a") == [0, 0, 1]
        assert [await site.items_of(account) for account in "xy"] == [["a"], []]
        assert len(await site.store.merges_of(["device"])) == 3

    on_two_sites(store_url, scenario)


def test_marks_that_a_stream_job_got_wrong_count_once_and_stop_nothing(store_url):
    async def scenario(site, _):
        await site.write(Event("ann", START, "a"))
        for content in (b"", b"Lann"):
            await site.store.ledger.append(marks_queue((share_of("ann") + 1) % SHARES), content)
        assert await site.counts("a") == [0, 0, 1]

    on_two_sites(store_url, scenario)


def test_a_read_that_is_too_large_for_the_timeout_is_made_in_parts(redis_url, monkeypatch):
    replies = RedisClient.replies

    async def only_small(client, commands, primary=None):
        if sum(command[0] == "ZRANGE" for command in commands) > 4:
            raise StoreUnavailable("no answer")
        return await replies(client, commands, primary)

    async def scenario(site, _):
        await site.write(*(Event(f"u{number}", START, "a") for number in range(100)))
        monkeypatch.setattr(RedisClient, "replies", only_small)
        assert await site.counts("a") == [0, 0, 100]

    on_two_sites(redis_url, scenario)


def test_each_behaviour_has_its_own_counters_under_the_stores_rule(store_url):
    async def scenario(site, other):
        await site.write(Impression("u", START, ["a"], request_id="r"), Event("u", START + 1, "a", "dislike"))
        await site.write(Impression("u", START + 9000, ["a"], request_id="r"))  # sent again
        await site.write(Impression("v", START, ["a", "a"]), Event("v", START - 900, "a", "view"))
        await site.write(Event("v", START + 2 * HOUR, "a", "buy"), Event("u", START - HOUR, "a", "like", "r"))
        assert await site.counts("a") == [3, 2, 4]
        assert await site.counts("a", "click") == [0, 0, 0]
        for behavior in ("dislike", "view", "like"):
            assert await site.counts("a", behavior) == [0, 1, 1]
        assert await site.counts("a", "buy") == [0, 0, 1]
        await other.store.set_feedback(FeedbackRule(clicks=("view",)))
        assert await site.counts("a", "buy") == [0, 1, 1]  # through the click

    on_two_sites(store_url, scenario)


def test_a_full_redis_still_deletes_and_counts(redis_server):
    async def scenario(site, other):
        await site.write(Event("stays", START, "a"), Event("goes", START, "a"))
        await site.recorder.merge_users("session", "stays")
        await site.store.add([Event("session", START, "b")])  # which will find no room to move
        redis_server.client.config_set("maxmemory", 1)
        assert await site.store.memory_used() > 1
        await site.recorder.delete_user("goes")
        await other.counting.count_own_shares()
        await other.counting.follower.follow()
        assert other.counting.follower.counters.take(keys_of(["a"]))[0, EVENTS] == 1

    on_two_sites(redis_server.url, scenario)


def test_owners_divide_the_shares_and_take_over_a_dead_ones(store_url, monkeypatch):
    async def scenario(*sites):
        dying, living = (owner.Seat(site.store) for site in sites)
        assert list(await living.shares()) == list(range(SHARES))
        with monkeypatch.context() as patch:
            patch.setattr(owner, "SEAT_SECONDS", 2)
            assert sorted([*await dying.shares(), *await living.shares()]) == list(range(SHARES))
        await asyncio.sleep(2.1)
        assert list(await living.shares()) == list(range(SHARES))

    on_two_sites(store_url, scenario)


def test_snapshots_replace_old_deltas_and_a_follower_that_slept_catches_up(store_url, monkeypatch):
    monkeypatch.setattr(follower, "SNAPSHOT_SECONDS", 0)
    monkeypatch.setattr(follower, "LEAST_BYTES_SAVED", 0)
    monkeypatch.setattr("penchant.counting.sums.ROWS_PER_PART", 2)

    async def scenario(site, sleeper):
        for number in range(30):
            await site.write(Event(f"u{number}", START, "a"))
            await site.counting.catch_up()
            await site.counting.follower.compact()
        left = await site.store.ledger.entries({deltas_queue(share): 0 for share in range(SHARES)})
        assert sum(map(len, left)) < 5
        assert await sleeper.counts("a") == [0, 0, 30]

    on_two_sites(store_url, scenario)


def test_a_recount_leaves_no_deltas_and_the_other_server_follows(store_url):
    async def scenario(site, other):
        await site.write(Event("ann", START, "a"))
        await site.counting.recount()
        assert not any(await site.store.ledger.entries({deltas_queue(share): 0 for share in range(SHARES)}))
        await site.write(Event("bob", START, "a"))
        assert await other.counts("a") == [0, 0, 2]

    on_two_sites(store_url, scenario)


@pytest.mark.parametrize("is_killed", [False, True])
def test_a_large_load_writes_no_sums_and_a_server_finishes_one_that_dies(store_url, monkeypatch, is_killed):
    async def scenario(site, loader):
        async def checked_replay(store, rule):
            monkeypatch.undo()
            found = await store.ledger.entries({deltas_queue(share): 0 for share in range(SHARES)})
            assert sum(len(entry.content) for entries in found for entry in entries) < 2000
            await site.counting.follower.follow()
            assert site.counting.follower.counters.take(keys_of(["a"]))[0, EVENTS] == 1  # which serves on
            if is_killed:
                raise StoreUnavailable("killed")
            return await snapshots.replay(store, rule)

        await site.write(Event("ann", START, "a"))
        await site.counting.catch_up()
        await loader.store.add([Event(f"u{n}", START, item) for n in range(50) for item in ("a", f"i{n}")])
        monkeypatch.setattr("penchant.counting.pipeline.replay", checked_replay)
        with suppress(StoreUnavailable):
            await loader.counting.finish_load(100, every_user=False)
        assert await site.counts("a") == [0, 0, 51]

    on_two_sites(store_url, scenario)


def test_a_share_that_redis_has_lost_is_counted_again(redis_url, shared_redis):
    async def scenario(site, _):
        await site.write(*(Event(f"u{number}", START, "a") for number in range(40)))
        await site.counting.catch_up()
        shared_redis.client.delete(*shared_redis.client.keys("*{share-3}*"))
        await site.store.sweep()
        assert await site.counts("a") == [0, 0, 40]

    on_two_sites(redis_url, scenario)


def test_a_replay_of_more_than_fits_gives_the_same_counts(store_url, monkeypatch):
    monkeypatch.setattr(snapshots, "MOST_REPLAYED", 7)

    async def scenario(site, _):
        await site.write(*(Event(f"u{number}", START + number, "a") for number in range(40)))
        assert await site.counting.recount() == 1 and await site.counts("a") == [0, 0, 40]

    on_two_sites(store_url, scenario)


def test_a_clock_that_runs_ahead_fades_nothing(store_url):
    async def scenario(site, _):
        now = int(time.time() * 1000)
        for row in (Event("u", now, "a"), Event("v", now + 20 * HOUR, "a"), Event("v", now, "b")):
            await site.write(row)
            await site.counting.catch_up()
        assert site.counting.follower.counters.take(keys_of(["a"]))[0, EVENTS] == pytest.approx(2, abs=0.1)

    on_two_sites(store_url, scenario)
