"""Waiters in threads, tasks and greenlets. A refund or a reset ends each one-hour wait."""

import asyncio
import contextvars
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest
import redis
import trio
import uvloop

from paceline import Limiter, RateLimited, Store, acquire_all, acquire_all_async
from servers import wait_until


@pytest.fixture
def limiter(live_store):
    return Limiter("10/hour", name="a", store=live_store)


async def start_queued_task(limiter, call):
    """Starts `call` as a task, and returns it once it is queued."""
    before = limiter.stats().waiting
    task = asyncio.create_task(call)
    while limiter.stats().waiting == before:
        assert not task.done(), task
        await asyncio.sleep(0.001)
    return task


def test_acquire_admits_in_fifo_order_regardless_of_cost(store, clock):
    limiter = Limiter("10/s burst 10", name="a", store=store)
    limiter.acquire(cost=10)
    admitted = []

    async def wait(index, cost):
        await limiter.acquire_async(cost=cost)
        admitted.append(index)

    async def main():
        await asyncio.gather(*(wait(*it) for it in enumerate([1, 1, 10, 1, 1])))

    asyncio.run(main())
    assert admitted == [0, 1, 2, 3, 4]
    assert clock.now() == pytest.approx(1_800_000_001.4, abs=0.002)


def test_higher_priority_is_admitted_first_and_equal_ones_in_order(limiter):
    admitted = []

    async def wait_for_turn(index, priority):
        if index % 2:
            decision = await acquire_all_async([(limiter, "", 10)], priority=priority)
        else:
            decision = await limiter.acquire_async(cost=10, priority=priority)
        admitted.append(index)
        await decision.refund_async()

    async def main():
        charge = await limiter.acquire_async(cost=10)
        calls = [wait_for_turn(*it) for it in enumerate([0, 5, -1, 5, 9])]
        tasks = [await start_queued_task(limiter, call) for call in calls]
        await charge.refund_async()
        await asyncio.gather(*tasks)

    asyncio.run(main())
    assert admitted == [4, 1, 3, 0, 2]


def test_max_waiting_refuses_additional_waiter(live_store):
    limiter = Limiter("1/hour", name="a", store=live_store, max_waiting=2)

    async def main():
        await limiter.acquire_async()
        for _ in range(2):
            await start_queued_task(limiter, limiter.acquire_async())
        with pytest.raises(RateLimited):
            await limiter.acquire_async()
        assert await limiter.acquire_async("another key")
        assert limiter.stats().waiting == 2

    asyncio.run(main())


def test_waiters_use_limit_that_is_current_at_their_turn(live_store):
    plans = {"": "1/hour"}
    limiter = Limiter("0/s", name="a", store=live_store, limit_for=plans.get, limit_timeout=30)

    async def main():
        await limiter.acquire_async()
        tasks = [await start_queued_task(limiter, limiter.acquire_async()) for _ in range(5)]
        plans[""] = "4/hour"
        limiter.refresh()
        decisions = await asyncio.gather(*tasks[:3])
        return [decision.used for decision in decisions], limiter.stats().waiting

    assert asyncio.run(main()) == ([2, 3, 4], 2)


def test_waiter_notices_reset_by_another_process(shared_url, name, run_script):
    limiter = Limiter("1/hour", name=name, store=Store(shared_url, timeout=30))
    limiter.acquire()
    code = (
        f"import paceline; paceline.Limiter('1/hour', name={name!r}, store={shared_url!r}).reset()"
    )

    async def main():
        waiter = await start_queued_task(limiter, limiter.acquire_async())
        run_script(code)
        return await asyncio.wait_for(waiter, 10)

    assert asyncio.run(main()).used == 1


@pytest.mark.parametrize("style", ["for", "async for", "async iterable"])
def test_pace_yields_each_item_when_its_cost_is_admitted(store, clock, style):
    limiter, start = Limiter("4/minute", name="a", store=store), clock.now()
    items = ["a", "bbb", "cc", "dddd"]

    async def generate_items():
        for item in items:
            yield item

    async def collect_times(source):
        return [(it, clock.now() - start) async for it in limiter.pace(source, "key", len)]

    if style == "for":
        times = [(it, clock.now() - start) for it in limiter.pace(items, "key", len)]
    else:
        times = asyncio.run(collect_times(items if style == "async for" else generate_items()))
    assert times == [("a", 0), ("bbb", 0), ("cc", 60), ("dddd", 120)]


def test_cancelled_pace_step_loses_no_item(limiter):
    async def main():
        items = limiter.pace_async("abc", cost=10)
        first = await anext(items)
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(anext(items), 0.02)
        await limiter.reset_async()
        return first, await anext(items)

    assert asyncio.run(main()) == ("a", "b")


def test_try_acquire_does_not_overtake_waiter(limiter):
    charge = limiter.acquire(cost=5)
    with ThreadPoolExecutor() as pool:
        waiter = pool.submit(limiter.acquire, cost=10)
        wait_until(lambda: limiter.stats().waiting)
        assert not limiter.try_acquire()
        assert limiter.try_acquire("another key")
        charge.refund()
        assert waiter.result(30).used == 10


def test_unattainable_timeout_raises_immediately(limiter):
    limiter.acquire(cost=10)
    for wait in (
        lambda: limiter.acquire(timeout=1800),
        lambda: acquire_all([(limiter, "free", 1), (limiter, "", 1)], timeout=1800),
        lambda: asyncio.run(limiter.acquire_async(timeout=1800)),
        lambda: asyncio.run(acquire_all_async([(limiter, "", 1)], 1800)),
    ):
        with pytest.raises(RateLimited) as raised:
            wait()
        assert raised.value.decision.retry_after > 1800
    assert limiter.peek("free").used == 0


def test_wait_for_timeout_dequeues_waiter(limiter):
    limiter.acquire(cost=5)
    with pytest.raises(asyncio.TimeoutError):
        asyncio.run(asyncio.wait_for(limiter.acquire_async(cost=10), 0.05))
    assert limiter.stats().waiting == 0
    assert limiter.try_acquire(cost=5)


@pytest.mark.parametrize("is_batch", [False, True], ids=["one", "all"])
def test_cancellation_racing_grant_refunds_charge(limiter, is_batch):
    async def cancel_during_grant(key, iteration_count):
        charge = await limiter.acquire_async(key, 10)
        call = (
            acquire_all_async([(limiter, key, 10)]) if is_batch else limiter.acquire_async(key, 10)
        )
        waiter = await start_queued_task(limiter, call)
        charge.refund()
        for _ in range(iteration_count):
            limiter.peek(key)  # A round trip, in which the grant can arrive.
            await asyncio.sleep(0)
        waiter.cancel()
        await asyncio.wait([waiter])
        if not waiter.cancelled():
            await waiter.result().refund_async()
        await asyncio.to_thread(wait_until, lambda: limiter.peek(key).used == 0)
        return waiter.cancelled()

    assert any(
        [
            asyncio.run(cancel_during_grant(iteration_count, iteration_count))
            for iteration_count in range(8)
        ]
    )


def test_closing_loop_dequeues_its_waiters(limiter):
    charge = limiter.acquire(cost=10)
    loop = asyncio.new_event_loop()
    loop.set_exception_handler(lambda *_: None)
    waiter = loop.run_until_complete(start_queued_task(limiter, limiter.acquire_async()))
    loop.close()
    assert limiter.stats().waiting == 0
    charge.refund()
    assert asyncio.run(limiter.acquire_async()).used == 1
    assert not waiter.done()


class LoopWithoutReaders(asyncio.SelectorEventLoop):
    """Like the default loop on Windows."""

    def add_reader(self, *args):
        raise NotImplementedError


def test_threads_and_all_loop_types_share_one_queue(limiter):
    def acquire_on_new_loop(make_loop):
        loop = make_loop()
        try:
            return loop.run_until_complete(limiter.acquire_async())
        finally:
            for task in asyncio.all_tasks(loop):
                task.cancel()
            loop.run_until_complete(asyncio.sleep(0))
            loop.close()

    charge = limiter.acquire(cost=10)
    loops = [asyncio.new_event_loop, uvloop.new_event_loop, LoopWithoutReaders] * 2
    with ThreadPoolExecutor(10) as pool:
        waiters = [pool.submit(acquire_on_new_loop, make_loop) for make_loop in loops]
        waiters += [pool.submit(limiter.acquire) for _ in range(4)]
        wait_until(lambda: limiter.stats().waiting == 10)
        charge.refund()
        assert sorted(waiter.result(30).used for waiter in waiters) == list(range(1, 11))


def test_closed_loops_leak_no_descriptors(redis_url, name):
    limiter = Limiter("1000/s", name=name, store=redis_url)
    asyncio.run(limiter.try_acquire_async())
    before = len(os.listdir("/dev/fd"))
    for run in [asyncio.run, uvloop.run, lambda call: trio.run(lambda: call)] * 15:
        run(limiter.try_acquire_async())
    assert len(os.listdir("/dev/fd")) < before + 10


def test_ten_thousand_waiters_do_not_poll_store(redis_url, name):
    limiter = Limiter("10000/hour", name=name, store=Store(redis_url, timeout=30))
    limiter.acquire(cost=10_000)

    def count_script_calls():
        with redis.Redis.from_url(redis_url) as client:
            return client.info("commandstats")["cmdstat_evalsha"]["calls"]

    async def main():
        waiters = [asyncio.create_task(limiter.acquire_async()) for _ in range(10_000)]
        await asyncio.to_thread(wait_until, lambda: limiter.stats().waiting == 10_000)
        before = count_script_calls()
        await asyncio.sleep(0.3)
        assert count_script_calls() - before < 10
        await limiter.reset_async()
        await asyncio.gather(*waiters)

    asyncio.run(main())
    assert limiter.peek().used == 10_000


def test_acquire_all_in_opposite_key_orders_does_not_deadlock(limiter):
    charge = limiter.acquire("a", 10)
    orders = ["ab", "ba"] * 5
    threads = [
        threading.Thread(target=acquire_all, args=([(limiter, key) for key in order],))
        for order in orders
    ]
    for thread in threads:
        thread.start()
    wait_until(lambda: limiter.stats().waiting)
    charge.refund()
    for thread in threads:
        thread.join()
    assert (limiter.peek("a").used, limiter.peek("b").used) == (10, 10)


def test_sigint_interrupts_acquire(run_script, url, name):
    code = """
        import os, signal, sys, threading, time
        from paceline import Limiter
        signal.signal(signal.SIGINT, signal.default_int_handler)
        limiter = Limiter("1/hour", name=sys.argv[2], store=sys.argv[1])
        limiter.acquire()
        def interrupt():
            while not limiter.stats().waiting:
                time.sleep(0.01)
            os.kill(os.getpid(), signal.SIGINT)
        threading.Thread(target=interrupt).start()
        try:
            limiter.acquire()
        except KeyboardInterrupt:
            print(limiter.stats().waiting, limiter.peek().used)
    """
    assert run_script(code, url, name) == "0 1"


def test_acquire_does_not_block_gevent_hub(run_script, url, name):
    code = """
        from gevent import monkey; monkey.patch_all()
        import os, sys, time, gevent
        from paceline import Limiter
        def plan(key):
            time.sleep(0.01)
            return "100/hour"
        _, url, name = sys.argv
        limiter = Limiter("0/s", name=name, store=url, limit_for=plan, limit_timeout=30)
        charge = limiter.acquire(cost=100)
        if child := os.fork():
            sys.exit(os.waitpid(child, 0)[1])
        waiters = [gevent.spawn(limiter.acquire) for _ in range(101)]
        while limiter.stats().waiting < 101:
            gevent.sleep(0.001)
        waiters.pop(0).kill()
        charge.refund()
        gevent.joinall(waiters, raise_error=True)
        print(limiter.peek().used)
    """
    assert run_script(code, url, name) == "100"


def test_cancellation_preserves_message_and_task_context(limiter):
    variable = contextvars.ContextVar("variable")

    async def wait():
        variable.set("mine")
        await limiter.acquire_async(cost=10)
        try:
            await limiter.acquire_async()
        except asyncio.CancelledError as error:
            return variable.get(), error.args

    async def main():
        waiter = await start_queued_task(limiter, wait())
        await asyncio.to_thread(
            wait_until, lambda: limiter.stats().allowed and limiter.stats().waiting
        )
        waiter.cancel("enough")
        return await waiter

    assert asyncio.run(main()) == ("mine", ("enough",))


@pytest.mark.parametrize(
    ("backend", "options"), [("asyncio", {"debug": True}), ("trio", {})], ids=["asyncio", "trio"]
)
def test_anyio_cancel_scope_cancels_acquire(limiter, backend, options):
    async def main():
        with anyio.move_on_after(0.05) as scope:
            await limiter.acquire_async()
        return scope.cancelled_caught

    limiter.acquire(cost=10)
    assert anyio.run(main, backend=backend, backend_options=options)
    assert (limiter.stats().waiting, limiter.peek().used) == (0, 10)


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_waiters_count_as_blocked_and_wake_on_refund(limiter, backend):
    async def main():
        charge = await limiter.acquire_async(cost=10)
        async with anyio.create_task_group() as tasks:
            for _ in range(3):
                tasks.start_soon(limiter.acquire_async)
            await anyio.wait_all_tasks_blocked()
            await charge.refund_async()

    anyio.run(main, backend=backend)
    assert limiter.peek().used == 3


def test_async_call_without_event_loop_raises_without_charging(redis_url, name):
    limiter = Limiter("1/hour", name=name, store=redis_url)
    with pytest.raises(RuntimeError):
        limiter.try_acquire_async().send(None)
    assert limiter.peek().used == 0


def test_blocking_acquire_on_loop_thread_overtakes_that_loops_waiter(limiter):
    async def main():
        charge = await limiter.acquire_async(cost=10)
        waiter = await start_queued_task(limiter, limiter.acquire_async())
        charge.refund()
        return limiter.acquire().used, (await waiter).used

    assert sorted(asyncio.run(main())) == [1, 2]
