"""Decisions, decorators and limits per account, in memory."""

import asyncio
import contextlib
import functools
import inspect
import itertools
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

import floodgate
import limits
import pyrate_limiter as pyrate
import rust_py_rate_limit
import throttled
import token_bucket

import paceline
from harness import (
    KEY_FORMATS,
    Trial,
    format_peer_name,
    generate_keys,
    list_all_keys,
    measure_medians,
    measure_nanoseconds_per_call,
    report_case,
)

# The hourly count of a limit that admits every call, and of one that refuses nearly all.
COUNTS = {"admits": 10_000_000, "refuses": 1}
P1_TARGETS = {14: 30, 36: 25}
P2_TARGETS = {"admits": 25, "refuses": 12}
Decide = Callable[[str], object]


class PerKeyBucketFactory(pyrate.BucketFactory):
    """pyrate-limiter's way to keep keys apart."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self.rates = [pyrate.Rate(count, pyrate.Duration.HOUR)]
        self.buckets: dict[str, pyrate.InMemoryBucket] = {}
        self.clock = pyrate.MonotonicClock()

    def wrap_item(self, name: str, weight: int = 1) -> pyrate.RateItem:
        return pyrate.RateItem(name, self.clock.now(), weight=weight)

    def get(self, item: pyrate.RateItem) -> pyrate.InMemoryBucket:
        if item.name not in self.buckets:
            self.buckets[item.name] = self.create(pyrate.InMemoryBucket, self.rates)
        return self.buckets[item.name]


def build_peers_by_kind(count: int) -> dict[str, dict[str, Decide]]:
    def build_limits_peer(strategy: Any) -> Decide:
        hit = strategy(limits.storage.MemoryStorage()).hit
        return functools.partial(hit, limits.RateLimitItemPerHour(count))

    def build_throttled_peer(using: str) -> Decide:
        store = throttled.MemoryStore(options={"MAX_SIZE": 100_000})
        return throttled.Throttled(using=using, quota=throttled.per_hour(count), store=store).limit

    pyrate_limiter = pyrate.Limiter(PerKeyBucketFactory(count))
    return {
        "sliding": {
            format_peer_name("limits", "moving window"): build_limits_peer(
                limits.strategies.MovingWindowRateLimiter
            ),
            format_peer_name("pyrate-limiter"): functools.partial(
                pyrate_limiter.try_acquire, blocking=False
            ),
        },
        "bucket": {
            format_peer_name("throttled-py", "token bucket"): build_throttled_peer("token_bucket"),
            format_peer_name("throttled-py", "GCRA"): build_throttled_peer("gcra"),
        },
        "fixed": {
            format_peer_name("limits", "fixed window"): build_limits_peer(
                limits.strategies.FixedWindowRateLimiter
            ),
            format_peer_name("throttled-py", "fixed window"): build_throttled_peer("fixed_window"),
        },
    }


def build_keyed_trial(
    decide: Decide, calls: int, distinct: int = 10_000, length: int = 14
) -> Trial:
    for key in list_all_keys(distinct, length):
        decide(key)
    return lambda: measure_nanoseconds_per_call(decide, generate_keys(calls, distinct, length))


def build_paceline_trials(count: int, length: int) -> dict[str, Trial]:
    suffixes = {"sliding": "", "bucket": f" burst {count}", "fixed": " fixed"}
    limiters = {kind: paceline.Limiter(f"{count}/hour{it}") for kind, it in suffixes.items()}
    return {
        kind: build_keyed_trial(limiter.try_acquire, 50_000, length=length)
        for kind, limiter in limiters.items()
    }


def measure_decisions() -> None:
    for (length, target), (outcome, count) in itertools.product(P1_TARGETS.items(), COUNTS.items()):
        kinds = build_peers_by_kind(count)
        peers = {name: decide for kind in kinds.values() for name, decide in kind.items()}
        trials = {name: build_keyed_trial(it, 5000, length=length) for name, it in peers.items()}
        times = measure_medians(build_paceline_trials(count, length) | trials)
        cases = [(kind, kind, list(names)) for kind, names in kinds.items()]
        cases += [("default against the fastest peer", "sliding", list(peers))]
        for case, kind, names in cases:
            label = f"{case}, 10k {length}-byte keys, {outcome}"
            report_case("P1", label, "ns", times[kind], {it: times[it] for it in names}, target)


def build_untargeted_peers(count: int) -> list[tuple[str, str, Decide]]:
    """The Rust-backed packages and one without a lock, each with the rule kind that it matches."""
    unlocked = token_bucket.Limiter(count / 3600, count, token_bucket.MemoryStorage())
    return [
        ("rust-py-rate-limit", "fixed", rust_py_rate_limit.RateLimiter(count, 3600).check),
        ("floodgate-rs", "fixed", floodgate.FixedMapping(count, timedelta(hours=1)).trigger),
        ("token_bucket", "bucket", unlocked.consume),
    ]


def measure_untargeted_peers() -> None:
    """floodgate-rs and token_bucket return less than a full decision.

    pace-python 1.0.6 is left out: importing its Linux wheel fails on an undefined symbol.
    """
    for length, (outcome, count) in itertools.product(KEY_FORMATS, COUNTS.items()):
        peers = build_untargeted_peers(count)
        trials = {name: build_keyed_trial(it, 10_000, length=length) for name, _, it in peers}
        times = measure_medians(build_paceline_trials(count, length) | trials)
        for name, kind, _ in peers:
            label = f"{kind}, 10k {length}-byte keys, {outcome}"
            report_case("others", label, "ns", times[kind], {format_peer_name(name): times[name]})


def echo(argument: object) -> object:
    return argument


async def echo_async(argument: object) -> object:
    return argument


def build_decorator_trial(function: Any, calls: int) -> Trial:
    refusals = (paceline.RateLimited, throttled.exceptions.LimitedError)

    def call_all() -> None:
        for index in range(calls):
            try:  # noqa: SIM105
                function(index)
            except refusals:
                pass

    async def await_all() -> None:
        for index in range(calls):
            try:  # noqa: SIM105
                await function(index)
            except refusals:
                pass

    def run_trial() -> float:
        with contextlib.closing(asyncio.new_event_loop()) as loop:
            started = time.perf_counter_ns()
            if inspect.iscoroutinefunction(function):
                loop.run_until_complete(await_all())
            else:
                call_all()
            return (time.perf_counter_ns() - started) / calls

    return run_trial


def measure_decorators() -> None:
    """The time includes the function's own. `limits` has no decorator; pyrate's cannot refuse."""
    for style, function, library in [
        ("sync", echo, throttled),
        ("async", echo_async, throttled.asyncio),
    ]:
        for outcome, count in COUNTS.items():
            peers = {
                format_peer_name("throttled-py", using): library.Throttled(
                    key="echo",
                    using=using,
                    quota=library.per_hour(count),
                    store=library.MemoryStore(),
                )
                for using in ("token_bucket", "fixed_window")
            }
            if outcome == "admits":
                rate = pyrate.Rate(count, pyrate.Duration.HOUR)
                peers[format_peer_name("pyrate-limiter")] = pyrate.Limiter(rate).as_decorator()
            trials = {
                name: build_decorator_trial(wrap(function), 5000) for name, wrap in peers.items()
            }
            value = build_decorator_trial(paceline.rate_limit(f"{count}/hour")(function), 50_000)
            times = measure_medians({"": value, **trials})
            report_case(
                "P2",
                f"{style} decorator, {outcome}",
                "ns",
                times.pop(""),
                times,
                P2_TARGETS[outcome],
            )


def measure_dynamic_limits() -> None:
    total, plan = 100_000, "2000000/hour"
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "limits.toml"
        keys = "".join(f'"{key}" = "{plan}"\n' for key in list_all_keys(total))
        path.write_text(f'[limiters.api]\nlimit = "1/hour"\n[limiters.api.keys]\n{keys}')

        async def lookup(key: str) -> str:
            return plan

        async def fill_cache() -> None:
            for key in list_all_keys(total):
                await looked_up.peek_async(key)

        looked_up = paceline.Limiter("1/hour", limit_for=lookup, limit_ttl=3600)
        asyncio.run(fill_cache())
        limiters = {
            "plain": paceline.Limiter(plan),
            "cached limit_for": looked_up,
            "policy": paceline.Policy.load(path).limiter("api"),
        }
        times = measure_medians(
            {name: build_keyed_trial(it.try_acquire, total, total) for name, it in limiters.items()}
        )
    plain = {"Paceline, plain limit": times.pop("plain")}
    for name, value in times.items():
        report_case("accounts", f"{name}, 100,000 accounts", "ns", value, plain, 1 / 1.5)


def measure_package() -> None:
    def build_import_trial(module: str) -> Trial:
        code = (
            f"import time; t = time.perf_counter(); import {module}; print(time.perf_counter() - t)"
        )
        return lambda: float(subprocess.check_output([sys.executable, "-c", code])) * 1000

    modules = {"limits": "limits", "throttled-py": "throttled", "pyrate-limiter": "pyrate_limiter"}
    trials = {
        format_peer_name(package): build_import_trial(module) for package, module in modules.items()
    }
    times = measure_medians({"": build_import_trial("paceline"), **trials})
    report_case("package", "import time", "ms", times.pop(""), times)
    for wheel in Path(__file__).parents[2].glob("dist/paceline-*.whl"):
        report_case("package", "wheel size", "MB", wheel.stat().st_size / 1e6)
