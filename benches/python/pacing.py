"""How closely waiters follow a rate, and what they cost."""

import asyncio
import functools
import time
from collections.abc import Awaitable, Callable

from aiolimiter import AsyncLimiter

import paceline
from harness import format_peer_name, measure_medians, report_case

SECONDS = 0.5


def create_bucket(rate: int) -> tuple[paceline.Limiter, int]:
    """A limiter whose bucket holds 20 ms of refill, and that burst."""
    burst = max(rate // 50, 1)
    return paceline.Limiter(f"{rate}/s burst {burst}"), burst


def measure_rate_percentage(rate: int, is_async: bool) -> float:
    """The clock starts before the bucket is emptied, so more than 100% would break the limit."""
    (limiter, burst), calls = create_bucket(rate), int(rate * SECONDS)

    async def consume() -> float:
        started = time.perf_counter()
        limiter.acquire(cost=burst)
        for _ in range(calls):
            await limiter.acquire_async() if is_async else limiter.acquire()
        return time.perf_counter() - started

    percentage = 100 * SECONDS / asyncio.run(consume())
    assert percentage <= 100.01, f"{percentage}% of {rate}/s"
    return percentage


def measure_achieved_rate() -> None:
    for rate in (10, 1000, 50_000):
        styles = {"acquire": False, "acquire_async": True}
        trials = {
            method: functools.partial(measure_rate_percentage, rate, it)
            for method, it in styles.items()
        }
        for method, percentage in measure_medians(trials).items():
            report_case(
                "rate", f"{method} at {rate:,}/s", "%", percentage, {"the limit": 100}, 0.98
            )


def measure_waiters() -> None:
    total = rate = 10_000

    def measure_cpu_time(create_acquire: Callable[[], Callable[[], Awaitable[object]]]) -> float:
        async def wait_all() -> float:
            acquire, started = create_acquire(), time.process_time()
            await asyncio.gather(*(acquire() for _ in range(total)))
            return (time.process_time() - started) * 1000

        return asyncio.run(wait_all())

    async def yield_once() -> None:
        await asyncio.sleep(0)

    peer = format_peer_name("aiolimiter")
    times = measure_medians(
        {
            "": lambda: measure_cpu_time(lambda: create_bucket(rate)[0].acquire_async),
            peer: lambda: measure_cpu_time(lambda: AsyncLimiter(rate / 50, 1 / 50).acquire),
            "floor": lambda: measure_cpu_time(lambda: yield_once),
        }
    )
    report_case(
        "waiters", "CPU for 10,000 waiters at 10,000/s", "ms", times[""], {peer: times[peer]}, 2
    )
    report_case("waiters", "CPU for 10,000 tasks with no limiter", "ms", times["floor"])
