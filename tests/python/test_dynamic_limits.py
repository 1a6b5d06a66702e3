"""`limit_for`, `Policy` and `EventLog`."""

import asyncio
import contextvars
import threading
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest

from paceline import ConfigError, Event, EventLog, Limiter, Policy
from servers import wait_until


def make_async(lookup):
    async def lookup_async(key):
        await anyio.sleep(0.01)
        return lookup(key)

    return lookup_async


def call_from_threads(limiter, key):
    with ThreadPoolExecutor(20) as pool:
        return list(pool.map(limiter.try_acquire, [key] * 20))


def call_from_tasks(limiter, key):
    async def main():
        return await asyncio.gather(*(limiter.try_acquire_async(key) for _ in range(20)))

    return asyncio.run(main())


def call_blocking_on_loop(limiter, key):
    async def main():
        return [limiter.try_acquire(key) for _ in range(20)]

    return asyncio.run(main())


LOOKUPS = {
    "sync": lambda lookup: lookup,
    "async": make_async,
    "lambda": lambda lookup: lambda key: make_async(lookup)(key),
}


@pytest.mark.parametrize("call", [call_from_threads, call_from_tasks, call_blocking_on_loop])
@pytest.mark.parametrize("kind", LOOKUPS)
def test_limit_for_runs_once_per_key_until_refresh(store, clock, kind, call):
    plans, requested_keys = {"acme": "5/hour"}, []
    lookup = LOOKUPS[kind](lambda key: requested_keys.append(key) or plans.get(key))
    limiter = Limiter("1/hour", name="a", store=store, limit_for=lookup, limit_timeout=30)
    assert sum(map(bool, call(limiter, "acme"))) == 5
    assert sum(map(bool, call(limiter, "visitor"))) == 1
    plans["acme"] = "8/hour"
    limiter.refresh("acme")
    assert sum(map(bool, call(limiter, "acme"))) == 3
    assert requested_keys == ["acme", "visitor", "acme"]


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_async_limit_for_runs_on_caller_thread(backend):
    async def lookup(key):
        await anyio.sleep(0)
        return "7/s" if threading.current_thread() is threading.main_thread() else None

    limiter = Limiter("1/s", limit_for=lookup, limit_timeout=30)
    assert anyio.run(limiter.try_acquire_async, backend=backend).limit == 7


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
@pytest.mark.parametrize("kind", LOOKUPS)
def test_limit_for_sees_context_variables_of_each_caller(kind, backend):
    count, limits = contextvars.ContextVar("count"), {}
    lookup = LOOKUPS[kind](lambda key: f"{count.get()}/hour")
    limiter = Limiter("0/hour", limit_for=lookup, limit_timeout=30)

    async def peek_limit(key):
        count.set(key)
        limits[key] = (await limiter.peek_async(key) if key > 1 else limiter.peek(key)).limit

    async def main():
        # More calls than the driver's batch threshold, above which they start outside their task.
        async with anyio.create_task_group() as tasks:
            for key in range(1, 41):
                tasks.start_soon(peek_limit, key)

    anyio.run(main, backend=backend)
    assert limits == {key: key for key in range(1, 41)}


def test_sync_limit_for_closes_django_connections(run_script, tmp_path):
    code = """
        import django, sys
        from concurrent.futures import ThreadPoolExecutor
        from django.conf import settings
        from django.db import connections
        from paceline import Limiter
        engine = "django.db.backends.sqlite3"
        settings.configure(DATABASES={"default": {"ENGINE": engine, "NAME": sys.argv[1]}})
        django.setup()
        used_connections = []

        def get_plan(key):
            used_connections.append(connections["default"])
            with connections["default"].cursor() as cursor:
                return cursor.execute("SELECT '7/hour'").fetchone()[0]

        limiter = Limiter("1/hour", limit_for=get_plan, limit_timeout=30)
        with ThreadPoolExecutor(8) as threads:
            print({decision.limit for decision in threads.map(limiter.peek, range(40))})
        print(len(used_connections), sum(it.connection is not None for it in used_connections))
    """
    assert run_script(code, tmp_path / "db.sqlite").splitlines() == ["{7}", "40 0"]


@pytest.mark.parametrize("kind", LOOKUPS)
@pytest.mark.parametrize(
    ("failure", "error_contains"),
    [(lambda: 1 / 0, "ZeroDivisionError"), (lambda: 60, "must be a str"), (lambda: "lots", "lots")],
)
def test_failed_limit_for_is_logged_and_uses_last_valid_result(
    kind, failure, error_contains, caplog
):
    results = iter([lambda: "5/hour", failure, failure])
    lookup = LOOKUPS[kind](lambda key: next(results)())
    limiter = Limiter("1/hour", limit_for=lookup, limit_timeout=30)
    assert limiter.peek("acme").limit == 5
    limiter.refresh("acme")
    assert limiter.peek("acme").limit == 5
    assert limiter.peek("new").limit == 1
    assert error_contains in caplog.text
    assert {record.name for record in caplog.records} == {"paceline"}


def test_hung_limit_for_blocks_neither_call_nor_exit(run_script):
    code = """
        import logging, sys, threading
        from paceline import Limiter
        logging.basicConfig(stream=sys.stdout)
        limiter = Limiter("3/s", limit_for=lambda key: threading.Event().wait(), limit_timeout=0.05)
        print(limiter.try_acquire().limit)
    """
    log, limit = run_script(code).splitlines()
    assert ("WARNING:paceline:" in log, "limit_timeout" in log, limit) == (True, True, "3")


def test_policy_applies_valid_edits_and_ignores_invalid_ones(tmp_path, live_store, caplog):
    def write_policy(text):
        (tmp_path / "new").write_text(f"[limiters.api]\n{text}\n")
        return (tmp_path / "new").replace(tmp_path / "limits.toml")

    api = Policy.load(write_policy('limit = "2/hour"'), store=live_store).limiter("api")
    assert isinstance(api, Limiter)
    assert asyncio.run(api.try_acquire_async("acme")).limit == 2
    write_policy('limit = "2/hour"\nkeys = { acme = "9/hour" }')
    wait_until(lambda: api.peek("acme").remaining == 8)
    path = write_policy('limit = "lots"')
    wait_until(lambda: api.peek("acme").limit == 9 and "line 2" in caplog.text)
    with pytest.raises(ConfigError, match="line 2"):
        Policy.load(path)


def test_event_refund_removes_only_counted_event(store, clock):
    posts = EventLog("5/hour", kinds={"video": "2/hour"}, name="posts", store=store)
    first = posts.add("alice", 17, kind="video", at=clock.now() - 1.5)
    posts.add("alice", "17", kind="video").refund()
    assert posts.recent("alice") == [Event("17", "video", 1_799_999_998.5)]
    with pytest.raises(ConfigError, match="no cost"):
        first.settle(2)
    first.refund()
    assert posts.recent("alice") == []
    with pytest.raises(ConfigError, match="audio"):
        posts.add("alice", "a", kind="audio")


def test_event_add_from_fifty_threads_admits_exactly_limit(live_store):
    posts = EventLog("5/hour", name="posts", store=live_store)
    start = threading.Barrier(50)

    def add_event(event_id):
        start.wait()
        return bool(posts.add("alice", event_id))

    with ThreadPoolExecutor(50) as pool:
        assert sum(pool.map(add_event, range(50))) == 5
    assert len(posts.recent("alice")) == 5


def test_limit_for_thread_count_is_bounded():
    release_lookups, started_keys = threading.Event(), []

    def lookup(key):
        started_keys.append(key)
        release_lookups.wait()
        return "7/hour"

    async def main():
        limiter = Limiter("1/hour", limit_for=lookup, limit_timeout=30)
        calls = asyncio.gather(*(limiter.peek_async(key) for key in range(500)))
        await asyncio.to_thread(wait_until, lambda: len(started_keys) >= 32)
        concurrent_count = len(started_keys)
        release_lookups.set()
        return concurrent_count, {decision.limit for decision in await calls}

    assert asyncio.run(main()) == (32, {7})
