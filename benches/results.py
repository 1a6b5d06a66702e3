"""Benchmark results, which every language prints as one JSON object a line."""

import json
import sys
from typing import TypedDict


class Result(TypedDict):
    """One measured case. `target` is how many times better than the peer Paceline should be."""

    row: str
    case: str
    unit: str
    paceline: float
    peer: str | None
    peer_value: float | None
    higher_is_better: bool
    target: float | None


def copy_node_peer(result: Result, results: list[Result]) -> Result:
    """Give a "Rust, ..." case on Redis the peer of the same "Node, ..." case."""
    node_case = (result["row"], result["case"].replace("Rust, ", "Node, ", 1))
    for other in results:
        if result["peer"] is None and (other["row"], other["case"]) == node_case:
            return {**result, "peer": other["peer"], "peer_value": other["peer_value"]}
    return result


def read_results() -> list[Result]:
    """Read standard input, and put the cases of a row together."""
    results: list[Result] = [json.loads(line) for line in sys.stdin if line.strip()]
    if not results:
        sys.exit("no benchmark results on standard input")
    rows = list(dict.fromkeys(result["row"] for result in results))
    results.sort(key=lambda result: rows.index(result["row"]))
    return [copy_node_peer(result, results) for result in results]


def compute_ratio(result: Result) -> float | None:
    """Return the ratio to the peer, if there is one."""
    value, peer_value = result["paceline"], result["peer_value"]
    if peer_value is None or min(value, peer_value) <= 0:
        return None
    return value / peer_value if result["higher_is_better"] else peer_value / value
