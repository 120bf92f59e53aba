"""A Sentinel group and a Redis Cluster, made of real servers that fail over within a second or two."""

from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

from support.redis_servers import RedisServer, free_port, wait_until

REPLICATE_AT_ONCE = ("repl-diskless-sync-delay 0",)


def wait_for_replica(primary):
    """Until the replica has every write: replication is asynchronous, and a failover loses the rest."""
    written = primary.client.info("replication")["master_repl_offset"]

    def caught_up():
        replica = primary.client.info("replication").get("slave0")
        return replica and replica["state"] == "online" and replica["offset"] >= written

    wait_until(caught_up)


@contextmanager
def sentinel_group(folder):
    with ExitStack() as stack:
        primary = stack.enter_context(RedisServer(folder / "primary", REPLICATE_AT_ONCE))
        follow = f"replicaof 127.0.0.1 {primary.port}"
        replica = stack.enter_context(RedisServer(folder / "replica", [follow]))
        wait_for_replica(primary)
        watch = [
            f"sentinel monitor shop 127.0.0.1 {primary.port} 1",
            "sentinel down-after-milliseconds shop 1500",
            "sentinel failover-timeout shop 3000",
        ]
        sentinel = stack.enter_context(RedisServer(folder / "sentinel", watch, sentinel=True))
        wait_until(lambda: [r for r in sentinel.client.sentinel_slaves("shop") if r["master-port"]])
        # Nothing listens at the first address, as when one Sentinel of several is down.
        url = f"redis+sentinel://127.0.0.1:{free_port()},{sentinel.address}/shop"
        yield SimpleNamespace(url=url, primary=primary, replica=replica, sentinel=sentinel)


@contextmanager
def cluster(folder):
    """Three primaries, and a replica of the first, which is the only server that the URL names."""
    with ExitStack() as stack:
        nodes = []
        for number, slots in enumerate([(0, 5460), (5461, 10922), (10923, 16383), None]):
            bus = free_port()
            settings = ["cluster-enabled yes", f"cluster-port {bus}", "cluster-node-timeout 1500"]
            node = stack.enter_context(RedisServer(folder / str(number), [*settings, *REPLICATE_AT_ONCE]))
            node.id = node.client.execute_command("CLUSTER MYID")
            node.client.execute_command("CLUSTER SET-CONFIG-EPOCH", number + 1)
            if slots:
                node.client.execute_command("CLUSTER ADDSLOTSRANGE", *slots)
            for other in nodes:
                other.client.execute_command("CLUSTER MEET", "127.0.0.1", node.port, bus)
            nodes.append(node)
        primary, *_, replica = nodes
        wait_until(lambda: replica.client.execute_command("CLUSTER REPLICATE", primary.id))
        wait_for_replica(primary)
        wait_until(lambda: all(_is_settled(node) for node in nodes))
        url = f"redis+cluster://{primary.address}"
        yield SimpleNamespace(url=url, primary=primary, replica=replica, primaries=nodes[:3])


def _is_settled(node):
    knows_replica = any("slave" in peer["flags"] for peer in node.client.cluster("NODES").values())
    return knows_replica and node.client.cluster("INFO")["cluster_state"] == "ok"
