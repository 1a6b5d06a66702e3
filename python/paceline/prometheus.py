"""Exports the statistics of every limiter in this process through `prometheus_client`."""

from collections.abc import Iterator

from prometheus_client import REGISTRY, CollectorRegistry
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ._metrics import CALLS_HELP, DEGRADED_HELP, ERRORS_HELP, WAITING_HELP, StatsAggregator

__all__ = ["register_metrics"]


class _LimiterCollector(Collector):
    def __init__(self) -> None:
        self._aggregator = StatsAggregator()

    def collect(self) -> Iterator[Metric]:
        calls = CounterMetricFamily("paceline_calls", CALLS_HELP, labels=["limiter", "outcome"])
        degraded = CounterMetricFamily("paceline_degraded", DEGRADED_HELP, labels=["limiter"])
        errors = CounterMetricFamily("paceline_errors", ERRORS_HELP, labels=["limiter"])
        waiting = GaugeMetricFamily("paceline_waiting", WAITING_HELP, labels=["limiter"])
        for label, stats in self._aggregator.collect_stats().items():
            calls.add_metric([label, "allowed"], stats.allowed)
            calls.add_metric([label, "refused"], stats.refused)
            degraded.add_metric([label], stats.degraded)
            errors.add_metric([label], stats.errors)
            waiting.add_metric([label], stats.waiting)
        yield from (calls, degraded, errors, waiting)


def register_metrics(registry: CollectorRegistry = REGISTRY) -> Collector:
    """Export all current and future limiters. Returns the collector, for `registry.unregister`."""
    collector = _LimiterCollector()
    registry.register(collector)
    return collector
