"""Print benchmark results as Markdown tables."""

from collections.abc import Iterable

from results import Result, compute_ratio, read_results


def format_value(value: float | None, unit: str = "") -> str:
    """Round a value to the digits that a noisy measurement supports."""
    if value is None:
        return ""
    return (f"{value:,.0f} {unit}" if value >= 100 else f"{value:.3g} {unit}").strip()


def print_row(cells: Iterable[str]) -> None:
    """Print one line of a table."""
    print(f"| {' | '.join(cells)} |")


def print_comparisons(results: list[Result]) -> None:
    """Print each case beside its peer and its target."""
    print("| row | case | Paceline | peer | peer's figure | times better | target |")
    print("|---|---|--:|---|--:|--:|---|")
    for result in results:
        times, target, unit = compute_ratio(result), result["target"], result["unit"]
        ratio = verdict = ""
        if times is not None:
            ratio = f"{times:.2f}x"
            if target is not None:
                verdict = f"{target:.3g}x: {'met' if times >= target else '**missed**'}"
        value, peer_value = (
            format_value(result["paceline"], unit),
            format_value(result["peer_value"], unit),
        )
        print_row(
            [result["row"], result["case"], value, result["peer"] or "", peer_value, ratio, verdict]
        )


def print_sweep(results: list[Result]) -> None:
    """Print cases named "interface: call" in microseconds, with a column for each interface."""
    calls: dict[str, dict[str, float]] = {}
    for result in results:
        interface, call = result["case"].split(": ")
        calls.setdefault(call, {})[interface] = result["paceline"] / 1000
    stores = ["memory", "ASGI", "Express", "file", "Redis"]
    interfaces = list(dict.fromkeys(name for times in calls.values() for name in times))
    interfaces.sort(key=lambda name: stores.index(name.split(", ")[1]))
    print_row(["µs a call", *interfaces])
    print("|---|" + "--:|" * len(interfaces))
    for call, times in calls.items():
        print_row([call, *(format_value(times.get(name)) for name in interfaces)])


def main() -> None:
    """Print the tables that have results."""
    results = read_results()
    if comparisons := [result for result in results if result["row"] != "sweep"]:
        print_comparisons(comparisons)
    if sweep := [result for result in results if result["row"] == "sweep"]:
        print()
        print_sweep(sweep)


if __name__ == "__main__":
    main()
