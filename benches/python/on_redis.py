"""Calls to a real Redis on loopback."""

import asyncio
import functools
import itertools
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

import limits
import limits.aio.strategies
import redis

import paceline
from harness import (
    Trial,
    format_peer_name,
    generate_keys,
    list_all_keys,
    measure_medians,
    measure_nanoseconds_per_call,
    report_case,
)
from servers import run_redis_server

COUNTS = {"admits": 1000, "refuses": 1}
KINDS = {"default limit": ("", "MovingWindow"), "fixed": (" fixed", "FixedWindow")}
MAX_IN_FLIGHT = 256
# By the number of calls in flight.
ASYNC_TARGETS = {1: 1.5, 16: 8, MAX_IN_FLIGHT: 25}


def build_serial_trial(
    call: Callable[[str], object], calls: int = 1500, distinct: int = 1000
) -> Trial:
    return lambda: 1e9 / measure_nanoseconds_per_call(call, generate_keys(calls, distinct))


def build_limits_hit(strategies: Any, strategy: str, storage: Any, count: int) -> Any:
    hit = getattr(strategies, f"{strategy}RateLimiter")(storage).hit
    return functools.partial(hit, limits.RateLimitItemPerHour(count, namespace=strategy))


def compare_with_limits(
    style: str, target: float, url: str, build_trials: Callable[..., dict[str, Trial]]
) -> None:
    """Like with like, and Paceline's default with the fixed window that users of limits pick."""
    for outcome, count in COUNTS.items():
        trials = {}
        for kind, (suffix, strategy) in KINDS.items():
            limiter = paceline.Limiter(
                f"{count}/hour{suffix}", name=f"{style} {kind} {outcome}", store=url
            )
            trials |= build_trials(kind, limiter, strategy, count)
        rates = measure_medians(trials)
        peers = {name: rate for name, rate in rates.items() if name not in KINDS}
        fixed = {name: rate for name, rate in peers.items() if "Fixed" in name}
        report_case(
            "D2", f"{style}, default limit, {outcome}", "/s", rates["default limit"], peers, target
        )
        report_case("D2", f"{style}, fixed, {outcome}", "/s", rates["fixed"], fixed, target)


def build_concurrent_trial(
    loop: asyncio.AbstractEventLoop,
    in_flight: int,
    call: Callable[[str], Awaitable[object]],
    calls: int,
) -> Trial:
    distinct = 1000 if in_flight < MAX_IN_FLIGHT else 10_000

    async def run_calls(keys: Iterator[str]) -> None:
        for key in keys:
            await call(key)

    async def measure(keys: list[str]) -> float:
        shared, started = iter(keys), time.perf_counter()
        await asyncio.gather(*(run_calls(shared) for _ in range(in_flight)))
        return len(keys) / (time.perf_counter() - started)

    loop.run_until_complete(measure(list_all_keys(distinct)))
    return lambda: loop.run_until_complete(measure(generate_keys(calls, distinct)))


def open_async_storage(url: str) -> Any:
    return limits.storage.storage_from_string(
        f"async+{url}", implementation="redispy", max_connections=MAX_IN_FLIGHT
    )


def measure_concurrent_calls(in_flight: int) -> None:
    trial = functools.partial(build_concurrent_trial, asyncio.new_event_loop(), in_flight)

    def build_trials(kind: str, limiter: Any, strategy: str, count: int) -> dict[str, Trial]:
        hit = build_limits_hit(limits.aio.strategies, strategy, storage, count)
        return {
            kind: trial(limiter.try_acquire_async, min(1500 * in_flight, 30_000)),
            format_peer_name("limits", strategy): trial(hit, 1500),
        }

    with run_redis_server() as server:
        storage = open_async_storage(server.url)
        style = f"asyncio, {in_flight} in flight"
        compare_with_limits(style, ASYNC_TARGETS[in_flight], server.url, build_trials)


def measure_serial_calls() -> None:
    def build_trials(kind: str, limiter: Any, strategy: str, count: int) -> dict[str, Trial]:
        hit = build_limits_hit(limits.strategies, strategy, storage, count)
        return {
            kind: build_serial_trial(limiter.try_acquire),
            format_peer_name("limits", strategy): build_serial_trial(hit),
        }

    with run_redis_server() as server:
        storage = limits.storage.storage_from_string(server.url)
        compare_with_limits("blocking", 1.5, server.url, build_trials)


def measure_events() -> None:
    with run_redis_server() as server:
        storage = limits.storage.storage_from_string(server.url)
        hit = build_limits_hit(limits.strategies, "MovingWindow", storage, 100)
        log, ids = paceline.EventLog("100/hour", name="posts", store=server.url), itertools.count()
        value = build_serial_trial(lambda key: log.add(key, next(ids)))
        rates = measure_medians(
            {"": value, format_peer_name("limits", "moving window"): build_serial_trial(hit)}
        )
        report_case("events", "EventLog.add on Redis, one at a time", "/s", rates.pop(""), rates, 2)

        trial = functools.partial(build_concurrent_trial, asyncio.new_event_loop(), MAX_IN_FLIGHT)
        hit = build_limits_hit(
            limits.aio.strategies, "MovingWindow", open_async_storage(server.url), 100
        )
        value = trial(lambda key: log.add_async(key, next(ids)), 10_000)
        rates = measure_medians(
            {"": value, format_peer_name("limits", "moving window"): trial(hit, 2500)}
        )
        report_case(
            "events",
            f"EventLog.add on Redis, {MAX_IN_FLIGHT} in flight",
            "/s",
            rates.pop(""),
            rates,
            2,
        )

    for shape, limit, kind in [("sorted set", "5/hour", None), ("hash", "unlimited", "post")]:
        case = f"Redis memory a user with 5 events, {shape}"
        report_case("events", case, "B", measure_bytes_per_user(limit, kind))


def measure_bytes_per_user(limit: str, kind: str | None, users: int = 10_000) -> float:
    """On a server of its own, because other clients' buffers count as used memory too."""
    with run_redis_server() as server, redis.Redis.from_url(server.url) as client:
        log = paceline.EventLog(limit, kinds={"post": "5/hour"}, name="posts", store=server.url)
        log.add("loads the script", "id", kind=kind)
        before = client.info("memory")["used_memory"]
        for user, post in itertools.product(range(users), range(5)):
            log.add(f"user:{user}", f"post-{user:04}-{post}", kind=kind)
        return float(client.info("memory")["used_memory"] - before) / users
