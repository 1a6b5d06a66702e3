"""The Python worker of `run.py`, which describes it."""

import asyncio
import itertools
import json
import os
import sys
import time

from paceline import Limiter, Store, try_acquire_all

key_indexes = itertools.count()


async def time_call(limiter: Limiter) -> int:
    index = next(key_indexes)
    key = f"{('user', 'a-key-that-is-too-long-to-be-stored-inline')[index % 2]}:{index}"
    start = time.perf_counter_ns()
    assert await limiter.try_acquire_async(key)
    return time.perf_counter_ns() - start


async def use_temporary_limiter(limit: str, url: str, iteration: int) -> None:
    """A distinct `timeout` keeps the store from reusing the connections of an earlier one."""
    store = Store(url, prefix=f"python{iteration}", timeout=5 + iteration / 1000)
    assert await Limiter(limit, name="temporary", store=store).try_acquire_async()


def use_limiters_in_child(limiters: list[Limiter]) -> None:
    if not (child_pid := os.fork()):
        is_allowed = False
        try:
            is_allowed = all(try_acquire_all([(it, f"child:{os.getpid()}")]) for it in limiters)
        finally:
            os._exit(not is_allowed)
    assert os.waitpid(child_pid, 0)[1] == 0


async def main() -> None:
    limit, loads = json.loads(sys.argv[1])
    pacer = Limiter("10/s burst 1")
    limiters = [(Limiter(limit, name="python", store=url), calls) for url, calls in loads]
    for iteration in itertools.count():
        await pacer.acquire_async()
        if iteration % 5 == 0:
            for url, _ in loads:
                await use_temporary_limiter(limit, url, iteration)
            use_limiters_in_child([limiter for limiter, _ in limiters])
        times = [[await time_call(limiter) for _ in range(calls)] for limiter, calls in limiters]
        print(json.dumps(times), flush=True)


asyncio.run(main())
