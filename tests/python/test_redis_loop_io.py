"""Redis failures while the asyncio loop performs the I/O itself."""

import asyncio
import contextlib
import gc
import sys
import time
import weakref

import pytest
import redis

from paceline import Limiter, Store, StoreError
from servers import find_free_port, run_redis_server, wait_until


@pytest.fixture
def server():
    with run_redis_server() as process, redis.Redis.from_url(process.url) as process.client:
        yield process


def build_limiter(url, timeout=30):
    return Limiter("1000000/day", name="api", store=Store(url, timeout=timeout))


def run_under_load(limiter, disturb):
    """Calls on eight keys while `disturb` runs. Returns the admitted, failed and stored counts."""

    async def main():
        admitted, failed = 0, 0

        async def call_repeatedly(key):
            nonlocal admitted, failed
            while not disturbance.done():
                try:
                    await limiter.try_acquire_async(key)
                    admitted += 1
                except StoreError:
                    failed += 1
                await asyncio.sleep(0.001)

        await asyncio.gather(*(limiter.try_acquire_async(key) for key in range(8)))
        disturbance = asyncio.create_task(asyncio.to_thread(disturb))
        await asyncio.gather(disturbance, *(call_repeatedly(key) for key in range(8)))
        return admitted + 8, failed

    admitted, failed = asyncio.run(main())
    return admitted, failed, sum(limiter.peek(key).used for key in range(8))


@pytest.mark.skipif(sys.platform != "linux", reason="other systems use the I/O thread")
def test_loop_watches_descriptor_and_is_still_collected(server):
    limiter, loop = build_limiter(server.url), asyncio.new_event_loop()
    reader_count = len(loop._selector.get_map())

    async def count_readers_during_call():
        call = asyncio.create_task(limiter.try_acquire_async())
        await asyncio.sleep(0)
        count = len(asyncio.get_running_loop()._selector.get_map())
        return count, (await call).used

    # One reader for the wakeup socket, and one for the I/O descriptor.
    assert loop.run_until_complete(count_readers_during_call()) == (reader_count + 2, 1)
    loop.close()
    reference = weakref.ref(loop)
    del loop
    gc.collect()
    assert reference() is None
    assert asyncio.run(limiter.try_acquire_async()).used == 2


def test_blocked_loop_causes_no_timeout(server, caplog):
    limiter = build_limiter(server.url, timeout=0.5)

    async def main():
        calls = asyncio.gather(*(limiter.try_acquire_async() for _ in range(300)))
        await asyncio.sleep(0)
        time.sleep(0.7)
        return [decision.used for decision in await calls]

    assert asyncio.run(main()) == list(range(1, 301))
    assert server.url not in caplog.text


def test_cancelled_calls_are_refunded(server):
    limiter = build_limiter(server.url)

    async def main():
        await limiter.try_acquire_async()
        server.client.client_pause(300)
        call = asyncio.create_task(limiter.try_acquire_async(cost=5))
        await asyncio.sleep(0.05)
        call.cancel()
        await asyncio.wait([call])
        return call.cancelled()

    assert asyncio.run(main())
    wait_until(lambda: limiter.peek().used == 1)


def test_cut_connections_charge_at_most_once(server):
    def cut_connections():
        for _ in range(8):
            time.sleep(0.06)
            server.client.client_kill_filter(_type="normal", skipme=True)
        time.sleep(0.06)

    admitted, failed, used = run_under_load(build_limiter(server.url), cut_connections)
    assert admitted <= used <= admitted + failed
    assert server.client.info()["total_connections_received"] > 4


def test_resharding_fails_no_call(tmp_path):
    with contextlib.ExitStack() as stack:
        nodes = []
        for bus_port in (find_free_port(), find_free_port()):
            options = ["--cluster-enabled", "yes", "--cluster-port", bus_port]
            options += ["--cluster-config-file", tmp_path / str(bus_port)]
            url = stack.enter_context(run_redis_server(None, *options)).url
            client = stack.enter_context(redis.Redis.from_url(url, decode_responses=True))
            nodes.append((client.execute_command, url, bus_port))
        (source, source_url, _), (target, target_url, bus_port) = nodes
        target_port = target_url.rsplit(":", 1)[1]
        source("CLUSTER", "ADDSLOTS", *range(16384))
        source("CLUSTER", "MEET", "127.0.0.1", target_port, bus_port)
        wait_until(lambda: all("state:ok" in run("CLUSTER", "INFO") for run in (source, target)))
        source_id, target_id = source("CLUSTER", "MYID"), target("CLUSTER", "MYID")

        def move_all_keys():
            for key in source("KEYS", "*"):
                slot = source("CLUSTER", "KEYSLOT", key)
                target("CLUSTER", "SETSLOT", slot, "IMPORTING", source_id)
                source("CLUSTER", "SETSLOT", slot, "MIGRATING", target_id)
                source("MIGRATE", "127.0.0.1", target_port, key, 0, 30000)
                time.sleep(0.02)
                for run in (target, source):
                    run("CLUSTER", "SETSLOT", slot, "NODE", target_id)

        limiter = build_limiter(source_url.replace("redis:", "redis+cluster:"))
        admitted, failed, used = run_under_load(limiter, move_all_keys)
        assert (failed, used, source("KEYS", "*:api:*")) == (0, admitted, [])


def test_calls_follow_sentinel_failover(server, tmp_path):
    port, config = server.url.rsplit(":", 1)[1], tmp_path / "sentinel.conf"
    config.write_text(f"sentinel monitor main 127.0.0.1 {port} 1\n")
    server.client.config_set("repl-diskless-sync-delay", 0)
    with contextlib.ExitStack() as stack:

        def connect(*options):
            url = stack.enter_context(run_redis_server(None, *options)).url
            return url, stack.enter_context(redis.Redis.from_url(url))

        _, replica = connect("--replicaof", "127.0.0.1", port, "--dir", tmp_path)
        wait_until(lambda: replica.info()["master_link_status"] == "up")
        sentinel_url, sentinel = connect(config, "--sentinel")

        def start_failover():
            with contextlib.suppress(redis.ResponseError):
                return sentinel.execute_command("SENTINEL", "FAILOVER", "main")

        def fail_over():
            wait_until(start_failover)
            wait_until(lambda: replica.info("commandstats").get("cmdstat_evalsha"))

        limiter = build_limiter(sentinel_url.replace("redis:", "redis+sentinel:") + "/main")
        admitted, failed, used = run_under_load(limiter, fail_over)
        assert 8 < used <= admitted + failed
