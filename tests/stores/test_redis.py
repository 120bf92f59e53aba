"""Redis: URLs, passwords, TLS, the documented format, outages and failovers."""

import asyncio
import itertools
import json
import math
import re
import subprocess
import traceback
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest
from redis.crc import key_slot

from penchant.errors import StoreUnavailable, UserError
from penchant.records.history import Event, HistoryRule, Impression, Item
from penchant.stores import open_store
from penchant.stores.redis.client import EXCHANGES_PER_SHARD
from penchant.stores.redis.url import parse_url
from support.programs import find_program
from support.redis_groups import cluster, sentinel_group, wait_for_replica
from support.redis_servers import RedisServer, free_port, wait_until
from support.stores import BlockingStore, history_of

RULE = HistoryRule(10)
KEY = "penchant:v1:default:user:u"


def one_click_each(timestamp, users=60):
    return [Event(f"u{n}", timestamp, f"i{timestamp}") for n in range(users)]


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("redis://localhost", {"hosts": [("localhost", 6379)], "db": 0, "password": None, "tls": None}),
        ("rediss://me:p%40ss@[::1]:7/2", {"hosts": [("::1", 7)], "db": 2, "password": "p@ss", "tls": {}}),
        ("redis://:a/b?c#d@e@localhost", {"password": "a/b?c#d@e", "description": "redis://localhost"}),
        ("redis+sentinel://a,b:1/shop/3", {"hosts": [("a", 26379), ("b", 1)], "service": "shop", "db": 3}),
        ("rediss+cluster://a,b", {"hosts": [("a", 6379), ("b", 6379)], "topology": "cluster", "tls": {}}),
    ],
)
def test_url_forms(url, expected):
    assert {name: getattr(parse_url(url), name) for name in expected} == expected


@pytest.mark.parametrize(
    "url",
    [
        "postgres://me:secret@localhost",
        "redis:/:secret@localhost",
        "redis://:secret",
        "redis://secret@localhost",
        "redis://:secret@localhost:99999",
        "redis://:secret@localhost/zero",
        "redis://:secret@localhost,localhost",
        "redis://localhost?password=secret",
        "rediss://:secret@localhost?ssl_ca_certs=missing.pem",
        "redis+sentinel://:secret@localhost",
        "redis+cluster://:secret@localhost/1",
    ],
)
def test_a_bad_url_is_refused_without_showing_it(url):
    with pytest.raises(UserError) as refusal:
        open_store(url)
    assert "secret" not in str(refusal.value)


def test_passwords_work_and_are_never_shown(tmp_path, monkeypatch):
    with RedisServer(tmp_path, (), password="right-secret") as server:
        for url in (server.url, f"redis://:wrong-secret@{server.address}"):
            with BlockingStore(url) as store, pytest.raises(StoreUnavailable, match="_PASSWORD") as refusal:
                store.ping()
            assert "-secret" not in "".join(traceback.format_exception(refusal.value))
        with BlockingStore(f"redis://:right-secret@{server.address}/2") as store:
            store.add([Event("u", 1, "a")])
            assert store.store.description == f"{server.url}/2"
        assert list(server.client.info("keyspace")) == ["db2"]
        monkeypatch.setenv("PENCHANT_STORE_PASSWORD", "right-secret")
        with BlockingStore(f"{server.url}/2") as store:
            assert store.history("u", RULE) == ["a"]


@pytest.mark.parametrize("form", ["redis://{}", "redis+cluster://{}", "redis+sentinel://{}/shop"])
def test_a_server_without_the_auth_command_is_not_quoted(tmp_path, monkeypatch, caplog, form):
    monkeypatch.setenv("PENCHANT_STORE_PASSWORD", "top\nsecret" * 20)
    monkeypatch.setenv("PENCHANT_SENTINEL_PASSWORD", "secret")
    with (
        RedisServer(tmp_path, ["rename-command AUTH login"]) as server,
        BlockingStore(form.format(server.address)) as store,
        pytest.raises(StoreUnavailable) as refusal,
    ):
        store.ping()
    assert "secret" not in str(refusal.value) + caplog.text


def certified(folder, name):
    """Lines of redis.conf for a new certificate, and the URL's options that trust and present it."""
    key, certificate = folder / "key.pem", folder / "certificate.pem"
    request = f"req -x509 -newkey rsa:2048 -nodes -subj /CN=redis -addext subjectAltName={name}"
    openssl = find_program("openssl", "openssl")
    subprocess.run([openssl, *request.split(), "-keyout", key, "-out", certificate], check=True)
    files = {"key": key, "cert": certificate, "ca-cert": certificate}
    trusting = f"?ssl_ca_certs={certificate}&ssl_certfile={certificate}&ssl_keyfile={key}"
    return [f"tls-{kind}-file {file}" for kind, file in files.items()], trusting


@pytest.mark.parametrize("topology", ["sentinel", "cluster"])
def test_a_discovered_server_may_have_a_certificate_for_the_urls_name(tmp_path, topology):
    (tls, trusting), port = certified(tmp_path, "DNS:localhost"), free_port()
    with ExitStack() as stack:
        if topology == "cluster":
            settings = ["cluster-enabled yes", f"cluster-port {free_port()}", "tls-cluster yes"]
            settings += ["cluster-announce-ip 127.0.0.1", f"tls-port {port}", *tls]
            node = stack.enter_context(RedisServer(tmp_path, settings))
            node.client.execute_command("CLUSTER ADDSLOTSRANGE", 0, 16383)
            wait_until(lambda: node.client.cluster("INFO")["cluster_state"] == "ok")
            url = f"rediss+cluster://HOST:{port}{trusting}"
        else:
            stack.enter_context(RedisServer(tmp_path, [f"tls-port {port}", *tls]))
            own = free_port()
            watch = [
                f"tls-port {own}",
                *tls,
                "tls-replication yes",
                f"sentinel monitor shop 127.0.0.1 {port} 1",
            ]
            stack.enter_context(RedisServer(tmp_path / "sentinel", watch, sentinel=True))
            url = f"rediss+sentinel://HOST:{own}/shop{trusting}"
        with BlockingStore(url.replace("HOST", "localhost")) as store:
            store.add([Event("u", 1, "a")])
            assert store.history("u", RULE) == ["a"]
        with (
            BlockingStore(url.replace("HOST", "127.0.0.1")) as store,
            pytest.raises(StoreUnavailable, match="certificate verify"),
        ):
            store.ping()


def test_tls_checks_the_certificate(tmp_path):
    (tls, trusting), port = certified(tmp_path, "IP:127.0.0.1"), free_port()
    with RedisServer(tmp_path, [f"tls-port {port}", *tls]):
        with BlockingStore(f"rediss://127.0.0.1:{port}{trusting}") as store:
            store.add([Event("u", 1, "a")])
            assert store.history("u", RULE) == ["a"]
        for url in (f"rediss://127.0.0.1:{port}", f"rediss://localhost:{port}{trusting}"):
            with BlockingStore(url) as store, pytest.raises(StoreUnavailable, match="certificate verify"):
                store.ping()


def test_another_program_can_write_the_documented_format(redis_url, shared_redis):
    shared_redis.client.zadd(KEY, {"hat\0buy\0" + "20": 20, "cap\0\0" + "10": 10})
    with BlockingStore(redis_url) as store:
        store.add([Event("u", 20, "hat", "buy")])
        assert store.events("u") == [Event("u", 10, "cap"), Event("u", 20, "hat", "buy")]
        shared_redis.client.zadd(KEY, {"scarf": 15})
        with pytest.raises(StoreUnavailable, match="mend the program"):
            store.history("u", RULE)


def test_a_usual_history_is_one_command(redis_url, shared_redis):
    with BlockingStore(redis_url) as store:
        store.add([Event("u", n, "a", "pv") for n in range(1000)])
        shared_redis.client.config_resetstat()
        assert store.history("u", RULE) == store.history("u", HistoryRule(10, ("pv",))) == ["a"] * 10
    assert shared_redis.client.info("commandstats")["cmdstat_zrange"]["calls"] == 2


def test_reads_that_share_an_exchange_keep_their_own_replies_and_faults(redis_url, shared_redis):
    async def together(store):
        reads = [asyncio.create_task(history_of(store, f"u{n}", RULE)) for n in range(40)]
        await asyncio.sleep(0)
        reads[0].cancel()
        return await asyncio.gather(*reads, return_exceptions=True)

    shared_redis.client.set(KEY + "1", "not a history")
    with BlockingStore(redis_url) as store:
        store.add([Event(f"u{n}", 1, f"i{n}") for n in range(2, 40)])
        shared_redis.client.config_resetstat()
        cancelled, refused, *histories = store.run(together(store.store))
    assert isinstance(cancelled, asyncio.CancelledError)
    assert isinstance(refused, StoreUnavailable) and "WRONGTYPE" in str(refused)
    assert histories == [[f"i{n}"] for n in range(2, 40)]
    assert shared_redis.client.info("stats")["total_reads_processed"] < 10


def test_a_write_with_retention_off_lifts_an_earlier_expiry(redis_url, shared_redis):
    for seconds, expires in ((3600, True), (None, False)):
        with BlockingStore(redis_url, expire_idle_seconds=seconds) as store:
            store.add([Event("u", 1, "a")])
        assert (shared_redis.client.ttl(KEY) > 0) == expires


def test_turning_retention_off_lifts_every_expiry(redis_url, shared_redis, monkeypatch):
    monkeypatch.setattr("penchant.stores.redis.store.KEYS_PER_SCAN", 1)
    with BlockingStore(redis_url, expire_idle_seconds=3600) as store:
        store.add(one_click_each(1, users=300))
    shared_redis.client.set("another program's", 1, ex=3600)
    with BlockingStore(redis_url) as store:
        store.expire()
    assert shared_redis.client.info("keyspace")["db0"]["expires"] == 1


@pytest.mark.parametrize(
    ("policy", "limit", "idle", "risky"),
    [
        ("allkeys-lru", "1gb", None, True),
        ("allkeys-lru", 0, None, False),
        ("volatile-lru", "1gb", None, False),
        ("volatile-ttl", "1gb", 60, True),
        ("noeviction", "1gb", 60, False),
    ],
)
def test_eviction_is_a_risk_only_if_it_can_reach_our_keys(tmp_path, policy, limit, idle, risky):
    with (
        RedisServer(tmp_path, [f"maxmemory {limit}", f"maxmemory-policy {policy}"]) as server,
        BlockingStore(server.url, expire_idle_seconds=idle) as store,
    ):
        assert store.eviction_risk() == (f"maxmemory-policy {policy}" if risky else None)


def test_reads_and_the_catalogues_poll_go_on_while_writes_are_paused(redis_server):
    with BlockingStore(redis_server.url, timeout=5) as store:
        store.put_items([Item("a", {})])
        store.was_emptied()
        redis_server.client.client_pause(60_000, all=False)
        assert (list(store.catch_up()[0]), store.events("u"), store.was_emptied()) == (["a"], [], False)


@pytest.mark.parametrize("clustered", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_documented_acl_allows_everything(tmp_path, clustered):
    manual = (Path(__file__).parents[2] / "docs" / "stores.md").read_text()
    rules = re.search(r"ACL SETUSER[^`]*", manual)[0].split()
    with (cluster if clustered else RedisServer)(tmp_path) as redis:
        for node in redis.primaries if clustered else [redis]:
            node.client.execute_command(*rules)
            node.client.config_set("maxmemory", "1gb", "maxmemory-policy", "allkeys-lru")
        url = redis.url.replace("//", "//penchant:PASSWORD@") + ("" if clustered else "/1")
        for retention in ({"keep_events": 5, "expire_idle_seconds": 60}, {}):
            with BlockingStore(url, namespace=f"n{len(retention)}", **retention) as store:
                store.add(one_click_each(1))
                store.append([Event("u0", 2, "a")])
                store.put_items([Item("a", retention)])
                store.add([], [Impression("session", 1, ["a"])])
                store.run((counting := store.counting()).users.merge("session", "u0"))
                for step in (counting.recount, counting.count_own_shares, counting.keep_up, counting.close):
                    store.run(step())
                assert len(store.impressions()) == len(store.pages_at("u0", 1)) == 1
                store.expire()
                store.run(counting.users.delete("u0"))
                store.run(counting.catch_up())
                assert counting.follower.counters.items() and store.memory_used()
                assert not store.was_emptied()
                store.mark_loaded()
                assert store.history("u1", RULE) == ["i1"]
                assert (len(store.everything()), list(store.catch_up()[0])) == (59, ["a"])
                assert store.eviction_risk()


def test_a_user_who_may_only_read_and_write_can_serve(redis_server):
    redis_server.client.execute_command("ACL SETUSER plain on >word ~* +@read +@write")
    with BlockingStore(f"redis://plain:word@{redis_server.address}") as store:
        store.expire()
        assert (store.catch_up()[0], store.eviction_risk(), store.was_emptied()) == ({}, None, False)


def test_a_loss_is_remembered_until_a_log_is_loaded(redis_url, shared_redis):
    with BlockingStore(redis_url) as running, BlockingStore(redis_url) as started_later:
        assert not running.was_emptied()
        for _ in range(2):
            shared_redis.client.flushall()
            running.add([Event("u", 1, "a")])
            with BlockingStore(redis_url) as restarted:
                assert not restarted.was_emptied()
            assert running.was_emptied()
            started_later.mark_loaded()
            assert not running.was_emptied()


@pytest.mark.slow
def test_the_loss_of_one_shard_is_noticed(tmp_path):
    with cluster(tmp_path) as servers, BlockingStore(servers.url) as store:
        for node in servers.primaries:
            assert not store.was_emptied()
            node.client.flushall()
            assert store.was_emptied()
            store.mark_loaded()


@pytest.mark.parametrize("clustered", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_merge_that_is_cut_off_at_any_step_loses_nothing(tmp_path, monkeypatch, clustered):
    with (cluster if clustered else RedisServer)(tmp_path) as redis, BlockingStore(redis.url) as store:
        client, steps_left = store.store._client, [math.inf]
        replies = client.replies

        def failing(*arguments):
            steps_left[0] -= 1
            if steps_left[0] < 0:
                raise StoreUnavailable("cut off")
            return replies(*arguments)

        monkeypatch.setattr(client, "replies", failing)
        counting = store.counting()
        for steps in itertools.count():
            session, user = f"session{steps}", f"user{steps}"
            store.add([Event(session, 1, "a")], [Impression(session, 1, ["a"])])
            steps_left[0] = steps
            with suppress(StoreUnavailable):
                store.run(counting.users.merge(session, user))
            was_cut_off, steps_left[0] = steps_left[0] < 0, math.inf
            store.run(counting.users.merge(session, user))
            assert store.activity(user, 9, 9) == (["a"], ([""], [1], ["a"], [1]))
            assert store.activity(session, 9, 9) == ([], ([], [], [], []))
            if not was_cut_off:
                break
        assert steps > 8


def test_keys_of_format_1_open_whole(redis_url, shared_redis):
    """The sample holds every key that the release wrote for these events and items."""
    for command in json.loads(Path(__file__).with_name("redis-v1.json").read_text()):
        shared_redis.client.execute_command(*command)
    with BlockingStore(redis_url) as store:
        assert store.everything() == [
            Event("u1", 1700000000000, "i1", "view"),
            Event("u1", 1700000001000, "é"),
        ]
        store.put_items([Item("i1", {"title": "Hat"})])
        assert store.catch_up()[0] == {
            "i1": Item("i1", {"price": 0.1, "tags": [], "brand": None, "title": "Hat"}, False),
            "i2": Item("i2", {}, True),
        }


def test_a_full_redis_refuses_writes_and_still_reads(redis_server):
    with BlockingStore(redis_server.url) as store:
        store.add([Event("u", 1, "a")])
        redis_server.client.config_set("maxmemory", 1)
        with pytest.raises(StoreUnavailable, match="Redis is full"):
            store.add([Event("u", 2, "b")])
        assert store.history("u", RULE) == ["a"]
        assert store.changed_items(None)[0] == []


def test_a_primary_that_became_a_replica_is_dialled_again(redis_server):
    with BlockingStore(redis_server.url) as store:
        store.ping()
        redis_server.client.replicaof("127.0.0.1", free_port())
        redis_server.client.config_resetstat()
        with pytest.raises(StoreUnavailable, match="not at a replica"):
            store.add([Event("u", 1, "a")])
    assert redis_server.client.info("stats")["total_connections_received"] > 0


def test_a_store_opens_while_redis_is_down_and_survives_restarts(redis_server):
    redis_server.kill()
    with BlockingStore(redis_server.url) as store:
        with pytest.raises(StoreUnavailable, match="Check that Redis is running"):
            store.ping()
        redis_server.restart()
        store.add([Event("u", 1, "a")])
        redis_server.restart()
        assert store.history("u", RULE) == ["a"]  # the pooled connection is dead, and nobody notices


def test_a_frozen_redis_fails_every_caller_and_its_late_replies_reach_nobody(redis_server):
    users = [str(n) for n in range(3 * EXCHANGES_PER_SHARD)]

    async def read_all(users):
        return await asyncio.gather(
            *(history_of(store.store, u, RULE) for u in users), return_exceptions=True
        )

    with BlockingStore(redis_server.url, timeout=0.5) as store:
        store.add_when_it_recovers([Event(user, 1, user) for user in users], 10)
        store.run(read_all(users))
        redis_server.freeze()
        failures = store.run(read_all(users))
        assert all(type(error) is StoreUnavailable and "within 0.5 s" in str(error) for error in failures)
        redis_server.thaw()
        store.add_when_it_recovers([Event("u", 1, "a")], 3)
        assert store.run(read_all(users[::-1])) == [[user] for user in users[::-1]]


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["kill", "freeze"])
@pytest.mark.parametrize("group", [sentinel_group, cluster])
def test_failover_needs_no_help_and_stores_nothing_twice(tmp_path, group, fault):
    with group(tmp_path) as servers, BlockingStore(servers.url, timeout=0.5) as store:
        store.add_when_it_recovers(one_click_each(1), 10)
        wait_for_replica(servers.primary)
        getattr(servers.primary, fault)()
        store.add_when_it_recovers(one_click_each(1) + one_click_each(2), 10)
        assert servers.replica.client.info("replication")["role"] == "master"
        assert store.everything() == sorted(one_click_each(1) + one_click_each(2))


@pytest.mark.slow
def test_healthy_shards_answer_while_the_urls_only_node_is_frozen(tmp_path):
    users = {key_slot(f"{KEY}{n}".encode()) // 5462: f"u{n}" for n in range(30)}
    with cluster(tmp_path) as servers, BlockingStore(servers.url, timeout=1) as store:
        for node in (*servers.primaries, servers.replica):  # so that no failover ends the fault
            node.client.config_set("cluster-node-timeout", 600_000)
        store.add_when_it_recovers(one_click_each(1), 10)
        servers.primary.freeze()
        for _ in range(2):
            with pytest.raises(StoreUnavailable):
                store.history(users[0], RULE)
            store.run(asyncio.sleep(0.1))
            assert store.history(users[1], RULE) == store.history(users[2], RULE) == ["i1"]


@pytest.mark.slow
def test_writes_leave_a_live_primary_that_sentinel_has_replaced(tmp_path):
    with sentinel_group(tmp_path) as servers, BlockingStore(servers.url) as store:
        store.ping()
        wait_until(lambda: servers.sentinel.client.execute_command("SENTINEL", "FAILOVER", "shop"))
        wait_until(lambda: servers.sentinel.client.sentinel_master("shop")["port"] == servers.replica.port)
        store.run(asyncio.sleep(0.6))
        store.add([Event("u", 1, "a")])
        assert servers.replica.client.zcard(KEY) == 1

        servers.sentinel.kill()
        store.run(asyncio.sleep(0.6))
        assert store.history("u", RULE) == ["a"]


@pytest.mark.slow
def test_a_cluster_serves_everything_while_a_slot_moves(tmp_path):
    events, slot = sorted([*one_click_each(1), Event("u", 1, "a")]), key_slot(KEY.encode())
    with cluster(tmp_path) as servers, BlockingStore(servers.url, keep_events=5) as store:
        store.add(events)
        store.put_items([Item("a", {"category": "hats"})])
        assert store.catch_up()[0] == {"a": Item("a", {"category": "hats"})}
        assert all(node.client.dbsize() for node in servers.primaries)
        assert store.everything() == events
        assert len(store.sample_users(100)) == len(events)

        source, target = (servers.primaries[(slot // 5462 + step) % 3] for step in (0, 1))
        target.client.execute_command("CLUSTER SETSLOT", slot, "IMPORTING", source.id)
        source.client.execute_command("CLUSTER SETSLOT", slot, "MIGRATING", target.id)
        source.client.migrate("127.0.0.1", target.port, KEY, 0, 5000)
        store.add([Event("u", 2, "b")])
        assert store.history("u", RULE) == ["a", "b"]
        for node in (target, source):
            node.client.execute_command("CLUSTER SETSLOT", slot, "NODE", target.id)
        assert store.history("u", RULE) == ["a", "b"]

        with BlockingStore(source.url) as plain, pytest.raises(StoreUnavailable, match=r"redis\+cluster"):
            plain.events("u")
