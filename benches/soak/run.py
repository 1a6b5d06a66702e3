"""Churns keys in all three languages at once, and fails if a process keeps growing.

Usage: run.py SECONDS, on Linux. Ten times a second, a worker charges new keys on each store, half
of them short and half long, and prints a line of JSON: for each store, each call's nanoseconds.
Every fifth time it also opens, uses and drops a store and a limiter on each URL, and the Python
worker forks a child that uses the limiters.
"""

import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from servers import ROOT, run_redis_server

LIMIT = "5/10s"
CALLS_PER_ITERATION = {"memory": 2000, "file": 20, "Redis": 20}
WORKERS = {
    "Rust": [str(ROOT / "target" / os.environ.get("CARGO_BUILD_TARGET", "") / "release/churn")],
    "Python": [sys.executable, str(ROOT / "benches/soak/churn.py")],
    "Node": ["node", str(ROOT / "benches/soak/churn.mjs")],
}
# Allocators, garbage collectors and the number of stores awaiting closure vary by about this much.
TOLERANCE = 1.1

worker_has_failed = threading.Event()


class Resources(NamedTuple):
    megabytes: float
    threads: int
    descriptors: int


def read_resources(process_id: int) -> Resources:
    directory = Path(f"/proc/{process_id}")
    pages = int((directory / "statm").read_text().split()[1])
    threads, descriptors = (len(os.listdir(directory / name)) for name in ("task", "fd"))
    return Resources(pages * os.sysconf("SC_PAGESIZE") / 1e6, threads, descriptors)


def compute_peak(samples: list[Resources]) -> Resources:
    return Resources(*map(max, zip(*samples, strict=True)))


def format_tail_latency(histogram: Counter[int]) -> str:
    """The 99.9th percentile and the worst, from a histogram in units of 100 ns."""
    slower = 0
    for tenths in sorted(histogram, reverse=True):
        slower += histogram[tenths]
        if slower * 1000 > histogram.total():
            break
    return f"{tenths / 10:,.0f} µs, {max(histogram) / 1e4:.1f} ms"


def run_soak(language: str, urls: list[str], seconds: float) -> tuple[str, bool]:
    """Returns the language's table row, and whether its resource usage stopped growing."""
    workload = json.dumps([LIMIT, list(zip(urls, CALLS_PER_ITERATION.values(), strict=True))])
    samples, end = [], time.monotonic() + seconds
    histograms: list[Counter[int]] = [Counter() for _ in urls]
    with subprocess.Popen([*WORKERS[language], workload], stdout=subprocess.PIPE) as worker:
        assert worker.stdout is not None
        try:
            while time.monotonic() < end:
                if not (line := worker.stdout.readline()):
                    worker_has_failed.set()
                if worker_has_failed.is_set():
                    sys.exit("a worker ended early")
                for histogram, times in zip(histograms, json.loads(line), strict=True):
                    histogram.update(nanoseconds // 100 for nanoseconds in times)
                samples.append(read_resources(worker.pid))
        finally:
            worker.kill()
    third = len(samples) // 3
    middle, last = compute_peak(samples[third:-third]), compute_peak(samples[-third:])
    is_stable = all(after <= before * TOLERANCE for before, after in zip(middle, last, strict=True))
    keys = sum(histogram.total() for histogram in histograms)
    growth = [f"{before:.0f} → {after:.0f}" for before, after in zip(middle, last, strict=True)]
    cells = [language, f"{keys / 1e6:.1f}M", *growth, *map(format_tail_latency, histograms)]
    return f"| {' | '.join(cells)} |", is_stable


def main() -> None:
    with tempfile.TemporaryDirectory() as directory, run_redis_server() as server:
        urls = ["memory://", Path(directory).as_uri(), server.url]
        with ThreadPoolExecutor(len(WORKERS)) as pool:
            results = list(pool.map(lambda name: run_soak(name, urls, float(sys.argv[1])), WORKERS))
    tails = " | ".join(f"{store}: p99.9, worst" for store in CALLS_PER_ITERATION)
    print(f"| language | keys | MB | threads | descriptors | {tails} |")
    print("|---|" + "--:|" * 7, *(row for row, _ in results), sep="\n")
    if not all(is_stable for _, is_stable in results):
        sys.exit("a process was larger in the last third than in the middle one")


main()
