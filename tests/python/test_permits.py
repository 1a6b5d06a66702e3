"""`concurrent` rules: a slot is held while its call runs, and released on every exit."""

import asyncio
import contextlib
import gc
import inspect
import random
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest

from paceline import (
    ConfigError,
    Limiter,
    RateLimited,
    Store,
    acquire_permit_all,
    acquire_permit_all_async,
    rate_limit,
)
from servers import wait_until


@pytest.fixture
def limiter(live_store):
    return Limiter("1000/hour; 2 concurrent", name="a", store=live_store)


def count_held_slots(limiter, key=""):
    return limiter.get_usage(key).rules[-1].used


def test_permit_holds_one_slot_until_released_and_keeps_rate_charge(limiter):
    first = limiter.acquire_permit("acme", cost=100)
    with limiter.acquire_permit("acme") as second:
        with pytest.raises(RateLimited):
            limiter.acquire_permit("acme", timeout=0)
        limiter.acquire_permit("another key", timeout=0).release()
        first.decision.settle(40)
        assert not second.lost
    second.release()
    assert [rule.used for rule in limiter.get_usage("acme").rules] == [41, 1]
    first.release()
    assert count_held_slots(limiter, "acme") == 0


def test_calls_without_permit_raise_under_concurrent_rule(limiter):
    for method in (limiter.try_acquire, limiter.acquire):
        with pytest.raises(ConfigError, match="acquire_permit"):
            method()


def test_permit_works_without_concurrent_rule(live_store):
    limiter = Limiter("2/hour", name="a", store=live_store)
    with limiter as permit, limiter:
        assert permit.decision.used == 1
    with pytest.raises(RateLimited):
        limiter.acquire_permit(timeout=0)


def test_acquire_permit_all_takes_all_slots_or_none(limiter, live_store):
    tokens = Limiter("100/hour; 1 concurrent", name="b", store=live_store)
    items = [(limiter, ""), (tokens, "", 60)]

    async def main():
        async with acquire_permit_all_async(items) as permit:
            await permit.decision.parts[1].settle_async(10)
            with pytest.raises(RateLimited):
                acquire_permit_all(items, 0)
            return count_held_slots(limiter), count_held_slots(tokens)

    assert asyncio.run(main()) == (1, 1)
    assert [rule.used for rule in tokens.get_usage().rules] == [10, 0]


def test_threads_and_tasks_never_exceed_slot_count(limiter):
    running, peaks = set(), []

    @contextlib.contextmanager
    def track_job():
        running.add(job := object())
        peaks.append(len(running))
        yield
        running.remove(job)

    def run_jobs():
        for _ in range(5):
            with limiter, track_job():
                time.sleep(0.002)

    async def run_job_async():
        async with limiter:
            with track_job():
                await anyio.sleep(0.002)

    async def run_tasks():
        async with anyio.create_task_group() as tasks:
            for _ in range(10):
                tasks.start_soon(run_job_async)

    with ThreadPoolExecutor(6) as threads:
        jobs = [threads.submit(run_jobs) for _ in range(4)]
        jobs += [threads.submit(anyio.run, run_tasks, backend=it) for it in ("asyncio", "trio")]
        for job in jobs:
            job.result()
    assert (len(peaks), max(peaks), count_held_slots(limiter)) == (40, 2, 0)


def test_with_block_releases_its_own_permit_when_blocks_interleave(limiter):
    def hold_slot():
        with limiter as permit:
            yield permit

    first, second = hold_slot(), hold_slot()
    next(first)
    next(second).release()
    second.close()
    assert count_held_slots(limiter) == 1
    with contextlib.ExitStack() as stack:
        stack.enter_context(limiter)
        first.close()
        assert count_held_slots(limiter) == 1
    assert count_held_slots(limiter) == 0


def test_exception_and_garbage_collection_release_slot(limiter):
    with pytest.raises(KeyError) as raised, limiter.acquire_permit():
        raise KeyError
    cycle = [limiter.acquire_permit()]
    cycle.append(cycle)
    assert count_held_slots(limiter) == 1, raised
    del cycle
    gc.collect()
    assert count_held_slots(limiter) == 0


def test_cancellation_at_random_points_leaks_no_slot(limiter):
    generator = random.Random(1)

    async def hold_slot():
        async with limiter.acquire_permit_async():
            await asyncio.sleep(0)

    async def main():
        for _ in range(30):
            tasks = [asyncio.create_task(hold_slot()) for _ in range(4)]
            tasks.append(asyncio.create_task(limiter.acquire_permit_async()))
            for task in generator.sample(tasks, len(tasks)):
                await asyncio.sleep(generator.choice([0, 0, 0.0005]))
                task.cancel()
            await asyncio.wait(tasks)
            if not tasks[-1].cancelled():
                await tasks[-1].result().release_async()
        await asyncio.to_thread(wait_until, lambda: count_held_slots(limiter) == 0, 5)

    asyncio.run(main())
    assert limiter.stats().waiting == 0


def run_plain(observe):
    return observe()


async def run_coroutine(observe):
    await asyncio.sleep(0)
    return observe()


def run_generator(observe):
    yield
    yield observe()


async def run_async_generator(observe):
    yield
    yield observe()


def call_to_completion(function, *arguments):
    """Returns the call's result, or the last item that it yields."""

    async def resolve_result(result):
        return (
            await result
            if inspect.isawaitable(result)
            else [None, *[it async for it in result]][-1]
        )

    result = function(*arguments)
    if inspect.isawaitable(result) or inspect.isasyncgen(result):
        return asyncio.run(resolve_result(result))
    return [None, *result][-1] if inspect.isgenerator(result) else result


@pytest.mark.parametrize("function", [run_plain, run_coroutine, run_generator, run_async_generator])
def test_decorator_holds_slot_until_function_ends(limiter, function):
    limited = rate_limit(limiter)(function)
    assert call_to_completion(limited, lambda: count_held_slots(limiter)) == 1
    # The traceback references the permit, so garbage collection cannot be what releases it.
    with pytest.raises(ZeroDivisionError) as raised:
        call_to_completion(limited, lambda: 1 / 0)
    assert count_held_slots(limiter) == 0, raised
    with limiter, limiter:
        with pytest.raises(RateLimited):
            call_to_completion(limited, int)
        with pytest.raises(RateLimited):
            call_to_completion(rate_limit(limiter, on_limit="wait", timeout=0.01)(function), int)
        assert call_to_completion(rate_limit(limiter, on_limit="drop")(function), int) is None


def test_decorator_forwards_key_cost_and_keyword_arguments_under_concurrent_rule(limiter):
    @rate_limit(limiter, key="permit", cost="function", on_limit="wait")
    def read_usage(*, permit, function):
        return [rule.used for rule in limiter.get_usage(permit).rules]

    assert read_usage(permit="acme", function=7) == [7, 1]


def test_abandoned_generators_release_slot(limiter):
    async def main():
        generators = [rate_limit(limiter)(it)(int) for it in (run_generator, run_async_generator)]
        assert count_held_slots(limiter) == 0
        next(generators[0]), await anext(generators[1])
        assert count_held_slots(limiter) == 2
        generators.clear()
        await asyncio.to_thread(wait_until, lambda: count_held_slots(limiter) == 0, 5)

    asyncio.run(main())


def test_sigint_during_permit_wait_leaks_no_slot(limiter):
    def interrupt_main_thread():
        wait_until(lambda: limiter.stats().waiting)
        signal.raise_signal(signal.SIGINT)

    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with limiter, limiter, pytest.raises(KeyboardInterrupt):
            threading.Thread(target=interrupt_main_thread).start()
            limiter.acquire_permit()
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    assert (limiter.stats().waiting, count_held_slots(limiter)) == (0, 0)


def test_pool_workers_share_slots_without_store(run_script):
    code = """
        import multiprocessing, time
        from paceline import rate_limit

        @rate_limit("2 concurrent", on_limit="wait")
        def run_job(_):
            start = time.monotonic()
            time.sleep(0.03)
            return start, time.monotonic()

        if __name__ == "__main__":
            with multiprocessing.get_context("fork").Pool(5) as pool:
                jobs = pool.map(run_job, range(15), 1)
            print(max(sum(a <= start < b for a, b in jobs) for start, _ in jobs))
    """
    assert run_script(code) == "2"


HOLDER = """
import os, sys
from paceline import Limiter, Store
store = Store(sys.argv[1], timeout=30)
with Limiter("1 concurrent", name=sys.argv[2], store=store, permit_ttl=0.6) as permit:
    if not os.fork():
        permit.release()
        os._exit(0)
    os.wait()
    print("holding", flush=True)
    input()
    print(permit.lost)
"""


@pytest.mark.parametrize("stop_signal", [signal.SIGKILL, signal.SIGSTOP], ids=["kill", "stop"])
def test_slot_is_renewed_until_its_process_is_killed_or_stopped(shared_url, name, stop_signal):
    limiter = Limiter("1 concurrent", name=name, store=Store(shared_url, timeout=30))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    command = [sys.executable, "-c", HOLDER, shared_url, name]
    with subprocess.Popen(command, text=True, **pipes) as holder:
        try:
            assert holder.stdout.readline() == "holding\n"
            with pytest.raises(RateLimited):
                limiter.acquire_permit(timeout=1 if stop_signal == signal.SIGKILL else 0)
            holder.send_signal(stop_signal)
            with limiter.acquire_permit(timeout=10):
                if stop_signal == signal.SIGSTOP:
                    holder.send_signal(signal.SIGCONT)
                    stdout, stderr = holder.communicate("\n")
                    assert (stdout, "lost" in stderr) == ("True\n", True)
                assert count_held_slots(limiter) == 1
        finally:
            holder.kill()


def test_permit_granted_while_event_loop_is_blocked_is_held_on_arrival(shared_url, name):
    store = Store(shared_url, timeout=30)
    limiter = Limiter("1 concurrent; 10/day", name=name, store=store, permit_ttl=1)
    limiter.get_usage()

    async def acquire_across_blocked_loop():
        task = asyncio.ensure_future(limiter.acquire_permit_async())
        await asyncio.sleep(0)
        time.sleep(1.2)
        return await task

    with asyncio.run(acquire_across_blocked_loop()) as permit:
        assert not permit.lost
        assert [rule.used for rule in limiter.get_usage().rules] == [1, 1]
