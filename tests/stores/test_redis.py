"""Redis: URLs, passwords, TLS, the documented format, outages and failovers."""

import asyncio
import subprocess
import traceback

import pytest
from redis.crc import key_slot

from penchant.errors import StoreUnavailable, UserError
from penchant.history import Event, HistoryRule, Item
from penchant.stores import open_store
from penchant.stores.redis.client import EXCHANGES_PER_SHARD
from penchant.stores.redis.url import parse_url
from support.programs import find_program
from support.redis_groups import cluster, sentinel_group, wait_for_replica
from support.redis_servers import RedisServer, free_port, wait_until
from support.stores import BlockingStore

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


def test_tls_checks_the_certificate(tmp_path):
    key, certificate, port = tmp_path / "key.pem", tmp_path / "certificate.pem", free_port()
    request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=redis -addext subjectAltName=IP:127.0.0.1"
    openssl = find_program("openssl", "openssl")
    subprocess.run([openssl, *request.split(), "-keyout", key, "-out", certificate], check=True)
    files = {"key": key, "cert": certificate, "ca-cert": certificate}
    trusting = f"?ssl_ca_certs={certificate}&ssl_certfile={certificate}&ssl_keyfile={key}"
    with RedisServer(tmp_path, [f"tls-port {port}", *(f"tls-{k}-file {v}" for k, v in files.items())]):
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
        reads = [asyncio.create_task(store.history(f"u{n}", RULE)) for n in range(40)]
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
        return await asyncio.gather(*(store.store.history(u, RULE) for u in users), return_exceptions=True)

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
