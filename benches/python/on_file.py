"""Processes that share one limit with no server."""

import functools
import multiprocessing
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pyrate_limiter as pyrate

import paceline
from harness import Trial, format_peer_name, generate_keys, measure_medians, report_case
from servers import run_redis_server

COUNT = 10_000_000
SECONDS = 0.3
Open = Callable[[], Callable[[str], object]]


def run_worker(open_limiter: Open, start: Any, rates: Any) -> None:
    decide, keys = open_limiter(), generate_keys(100_000, 1000)
    decide("warm")
    start.wait()
    calls, started = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - started) < SECONDS:
        calls += bool(decide(keys[calls % len(keys)]))
    rates.put((calls, elapsed))


def build_trial(open_limiter: Open, count: int) -> Trial:
    def run_trial() -> float:
        context = multiprocessing.get_context("fork")
        start, rates = context.Barrier(count), context.Queue()
        arguments = (open_limiter, start, rates)
        workers = [context.Process(target=run_worker, args=arguments) for _ in range(count)]
        for worker in workers:
            worker.start()
        calls, elapsed = zip(*(rates.get(timeout=60) for _ in workers), strict=True)
        for worker in workers:
            worker.join()
        return float(sum(calls) / max(elapsed))

    return run_trial


def open_paceline(url: str) -> Callable[[str], object]:
    return paceline.Limiter(f"{COUNT}/hour", name="bench", store=url).try_acquire


def open_pyrate(path: Path) -> Callable[[str], object]:
    rates = [pyrate.Rate(COUNT, pyrate.Duration.HOUR)]
    bucket = pyrate.SQLiteBucket.init_from_file(rates, db_path=str(path), use_file_lock=True)
    return pyrate.Limiter(bucket).try_acquire


def measure_processes() -> None:
    for count in (1, 4):
        with tempfile.TemporaryDirectory() as directory, run_redis_server() as server:
            peer, on_redis = (
                format_peer_name("pyrate-limiter", "SQLite"),
                "Paceline on loopback Redis",
            )
            openers: dict[str, Open] = {
                "": functools.partial(open_paceline, Path(directory, "limits").as_uri()),
                peer: functools.partial(open_pyrate, Path(directory, "pyrate.db")),
                on_redis: functools.partial(open_paceline, server.url),
            }
            rates = measure_medians(
                {name: build_trial(opener, count) for name, opener in openers.items()}
            )
        case = f"file store, {count} process{'es' * (count > 1)}"
        for name, target in [(peer, 10), (on_redis, 5)]:
            report_case("F1", case, "/s", rates[""], {name: rates[name]}, target)
