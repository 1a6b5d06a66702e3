"""Alternated runs, medians, and the line that `benches/report.py` reads."""

import json
import random
import statistics
import time
from collections.abc import Callable, Mapping
from importlib.metadata import version

ROUNDS = 9
# Format strings of keys, by their length in bytes.
KEY_FORMATS = {14: "user:{:09}", 36: "{:08x}-9b7d-4c3e-8a6f-1d2e3f405a6b"}
# Takes no arguments and returns one sample.
Trial = Callable[[], float]


def measure_medians(trials: Mapping[str, Trial]) -> dict[str, float]:
    """Run every trial once to warm it up, and then all of them in turn."""
    samples = [{name: trial() for name, trial in trials.items()} for _ in range(ROUNDS + 1)]
    return {name: statistics.median(it[name] for it in samples[1:]) for name in trials}


def generate_keys(count: int, distinct: int = 10_000, length: int = 14) -> list[str]:
    """New strings in random order, which have no cached hash, as a request's would not."""
    return list(map(KEY_FORMATS[length].format, random.choices(range(distinct), k=count)))


def list_all_keys(distinct: int = 10_000, length: int = 14) -> list[str]:
    """Each key that `generate_keys` can return."""
    return list(map(KEY_FORMATS[length].format, range(distinct)))


def measure_nanoseconds_per_call(call: Callable[[str], object], keys: list[str]) -> float:
    started = time.perf_counter_ns()
    for key in keys:
        call(key)
    return (time.perf_counter_ns() - started) / len(keys)


def format_peer_name(package: str, detail: str = "") -> str:
    return f"{package} {version(package)} {detail}".strip()


def report_case(
    row: str,
    case: str,
    unit: str,
    value: float,
    peers: Mapping[str, float] | None = None,
    target: float | None = None,
) -> None:
    """Print one case, beside the best of `peers`."""
    is_higher_better = unit in ("/s", "%")
    peer = (max if is_higher_better else min)(peers, key=peers.__getitem__) if peers else None
    line = {
        "row": row,
        "case": f"Python, {case}",
        "unit": unit,
        "paceline": round(value, 2),
        "peer": peer,
        "peer_value": round(peers[peer], 2) if peers and peer else None,
        "higher_is_better": is_higher_better,
        "target": target,
    }
    print(json.dumps(line), flush=True)
