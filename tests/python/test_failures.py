"""Outages, leases, forks and exits."""

import asyncio
import logging
import signal

import pytest
import redis

from paceline import Limiter, Store, StoreError
from servers import find_free_port, run_redis_server, wait_until


@pytest.mark.parametrize(
    ("on_store_error", "expected"),
    [("local", [True, False]), ("allow", [True, True]), ("deny", [False, False])],
)
def test_on_store_error_applies_while_redis_is_down(on_store_error, expected):
    url = f"redis://127.0.0.1:{find_free_port()}"
    limiter = Limiter("1/hour", name="a", store=url, on_store_error=on_store_error)
    decisions = [limiter.try_acquire(), asyncio.run(limiter.try_acquire_async())]
    assert [(it.allowed, it.degraded) for it in decisions] == [(it, True) for it in expected]
    assert limiter.stats().degraded == 2


def test_outage_at_startup_is_logged_without_password(caplog):
    caplog.set_level(logging.INFO, "paceline")
    port = find_free_port()
    limiter = Limiter("9/s", name="a", store=f"redis://default:hunter2@127.0.0.1:{port}")
    with pytest.raises(StoreError, match=str(port)) as raised:
        limiter.try_acquire()
    limiter = Limiter(
        "9/s", name="a", store=f"redis://default:hunter2@127.0.0.1:{port}", on_store_error="deny"
    )
    with run_redis_server(port) as server, redis.Redis.from_url(server.url) as client:
        client.config_set("requirepass", "hunter2")
        wait_until(limiter.try_acquire)
        levels = [record.levelname for record in caplog.records if str(port) in record.getMessage()]
    assert levels == ["WARNING", "INFO"]
    assert "hunter2" not in caplog.text + str(raised.value)


@pytest.mark.parametrize("is_async", [False, True])
def test_stopped_redis_times_out_without_blocking_loop_and_recovers(is_async):
    async def call_while_ticking(limiter):
        call = limiter.try_acquire_async() if is_async else asyncio.to_thread(limiter.try_acquire)
        task, ticks = asyncio.ensure_future(call), 0
        while not task.done():
            ticks += 1
            await asyncio.sleep(0.001)
        return task.result(), ticks

    with run_redis_server() as server:
        store = Store(server.url, timeout=0.5)
        limiter = Limiter("1000/s", name="a", store=store, on_store_error="deny")
        wait_until(limiter.try_acquire)
        server.send_signal(signal.SIGSTOP)
        decision, ticks = asyncio.run(call_while_ticking(limiter))
        assert (decision.degraded, ticks > 5) == (True, True)
        server.send_signal(signal.SIGCONT)
        wait_until(limiter.try_acquire)


@pytest.mark.parametrize("user", [None, "app"])
def test_credentials_callback_reconnects_after_password_rotates(user):
    passwords = []

    def get_credentials():
        return passwords[-1] if user is None else (user, passwords[-1])

    with run_redis_server() as server, redis.Redis.from_url(server.url) as admin:
        store = Store(server.url, timeout=30, credentials=get_credentials)
        limiter = Limiter("9/hour", name="a", store=store, on_store_error="deny")
        for password in ("first", "second"):
            passwords.append(password)
            rules = ["on", "resetpass", f">{password}", "~*", "+@all"]
            admin.execute_command("ACL", "SETUSER", user or "default", *rules)
            admin.execute_command("ACL", "SETUSER", "default", "on" if user is None else "off")
            admin.client_kill_filter(_type="normal", skipme=True)
            assert wait_until(limiter.try_acquire).used == len(passwords)


@pytest.mark.parametrize(
    ("credentials", "error_contains"),
    [(lambda: 1 / 0, "ZeroDivisionError"), (lambda: 5, "must return a password")],
)
def test_failing_credentials_callback_raises_store_error(redis_url, credentials, error_contains):
    store = Store(redis_url, timeout=30, credentials=credentials)
    with pytest.raises(StoreError, match=error_contains):
        Limiter("1/s", name="a", store=store).try_acquire()


def test_lease_reduces_redis_calls_within_limit():
    with run_redis_server() as server, redis.Redis.from_url(server.url) as client:
        limiter = Limiter("20000/hour", name="a", store=server.url, lease=True)
        assert 19_000 <= sum(limiter.try_acquire().allowed for _ in range(30_000)) <= 20_000
        assert client.info("commandstats")["cmdstat_evalsha"]["calls"] < 1500


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_limiter_used_before_fork_works_in_parent_and_children(
    run_script, shared_url, name, method
):
    code = """
        import asyncio, multiprocessing, sys
        from paceline import Store, rate_limit

        store = Store(sys.argv[1], prefix=sys.argv[2], timeout=30)

        @rate_limit("50/hour", store=store, on_limit="drop")
        def work():
            return True

        def count_admitted(_):
            calls = [work, lambda: asyncio.run(work.limiter.try_acquire_async())] * 10
            return sum(bool(call()) for call in calls)

        if __name__ == "__main__":
            before = count_admitted(0)
            with multiprocessing.get_context(sys.argv[3]).Pool(4) as pool:
                children = pool.map_async(count_admitted, range(4))
                print(before + count_admitted(0) + sum(children.get()))
    """
    assert run_script(code, shared_url, name, method) == "50"


def test_event_add_from_fifty_processes_admits_exactly_limit(run_script, shared_url, name):
    code = """
        import multiprocessing, sys
        from paceline import EventLog, Store
        posts = EventLog("5/hour", name=sys.argv[2], store=Store(sys.argv[1], timeout=30))
        context = multiprocessing.get_context("fork")
        start, added = context.Barrier(50), context.SimpleQueue()
        def add_event(event_id):
            start.wait()
            added.put(posts.add("alice", event_id).allowed)
        for event_id in range(50):
            context.Process(target=add_event, args=(event_id,)).start()
        print(sum(added.get() for _ in range(50)), len(posts.recent("alice")))
    """
    assert run_script(code, shared_url, name) == "5 5"


def test_interpreter_exits_cleanly_with_busy_daemon_threads(run_script, url, name):
    code = """
        import asyncio, sys, threading, time
        from paceline import Limiter, Store
        store = Store(sys.argv[1], timeout=30)
        limiter = Limiter("2000/s burst 1", name=sys.argv[2], store=store)
        def acquire_forever():
            while True:
                limiter.acquire()
        async def await_forever():
            while True:
                await limiter.acquire_async()
        for _ in range(3):
            threading.Thread(target=acquire_forever, daemon=True).start()
            threading.Thread(target=asyncio.run, args=(await_forever(),), daemon=True).start()
        while limiter.stats().allowed < 20:
            time.sleep(0.005)
        print("done")
    """
    for _ in range(3):
        assert run_script(code, url, name) == "done"


def test_import_in_second_interpreter_raises_import_error(run_script):
    code = """
        import _testcapi, paceline
        _testcapi.run_in_subinterp(
            "try: import paceline\\nexcept ImportError as error: print(error, flush=True)"
        )
        try:
            paceline.Limiter("0/s").acquire()
        except paceline.RateLimited:
            print("refused")
    """
    error, result = run_script(code).splitlines()
    assert ("interpreter" in error, result) == (True, "refused")


def test_child_forked_during_batch_calls_does_not_deadlock(run_script, url, name):
    code = """
        import os, signal, sys, threading
        from paceline import Limiter, Store, try_acquire_all
        store = Store(sys.argv[1], prefix=sys.argv[2], timeout=30)
        items = [(Limiter("1000000000/hour", name=it, store=store), it) for it in "abcd"]

        def charge_forever():
            while True:
                try_acquire_all(items)

        threading.Thread(target=charge_forever, daemon=True).start()
        statuses = set()
        for _ in range(40):
            if not (child_pid := os.fork()):
                signal.alarm(20)
                os._exit(not try_acquire_all(items))
            statuses.add(os.waitpid(child_pid, 0)[1])
        print(statuses)
    """
    assert run_script(code, url, name) == "{0}"
