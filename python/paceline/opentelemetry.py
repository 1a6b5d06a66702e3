"""Exports the statistics of every limiter in this process through OpenTelemetry."""

from collections.abc import Callable

from opentelemetry.metrics import CallbackOptions, MeterProvider, Observation, get_meter

from ._metrics import CALLS_HELP, DEGRADED_HELP, ERRORS_HELP, WAITING_HELP, StatsAggregator
from ._native import __version__

__all__ = ["register_metrics"]


def register_metrics(meter_provider: MeterProvider | None = None) -> None:
    """Export all current and future limiters. The default is the global meter provider."""
    meter, aggregator = get_meter("paceline", __version__, meter_provider), StatsAggregator()

    def observe_field(
        field: str, **attributes: str
    ) -> Callable[[CallbackOptions], list[Observation]]:
        return lambda _: [
            Observation(getattr(stats, field), {"limiter": label, **attributes})
            for label, stats in aggregator.collect_stats().items()
        ]

    outcomes = [observe_field(outcome, outcome=outcome) for outcome in ("allowed", "refused")]
    create_counter = meter.create_observable_counter
    create_counter("paceline.calls", outcomes, "{call}", CALLS_HELP)
    create_counter("paceline.degraded", [observe_field("degraded")], "{call}", DEGRADED_HELP)
    create_counter("paceline.errors", [observe_field("errors")], "{call}", ERRORS_HELP)
    meter.create_observable_up_down_counter(
        "paceline.waiting", [observe_field("waiting")], "{call}", WAITING_HELP
    )
