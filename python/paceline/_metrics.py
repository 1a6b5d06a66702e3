"""Sums the statistics of all limiters by label, for the metrics exporters."""

import threading
import weakref
from collections import Counter, defaultdict

from ._limiter import Limiter, Stats, list_limiters

CALLS_HELP = "Decisions, by outcome"
DEGRADED_HELP = "Decisions made without the store or without a limit_for result"
ERRORS_HELP = "Calls that raised a store error"
WAITING_HELP = "Calls that are waiting to be admitted"


class StatsAggregator:
    """Accumulates differences, so that a counter does not fall when a limiter is collected."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._previous: weakref.WeakKeyDictionary[Limiter, Stats] = weakref.WeakKeyDictionary()
        self._totals: defaultdict[str, Counter[str]] = defaultdict(Counter)

    def collect_stats(self) -> dict[str, Stats]:
        """Return the totals by the limiters' name, or else route, function or limit text."""
        with self._lock:
            for totals in self._totals.values():
                totals["waiting"] = 0
            for limiter in list_limiters():
                totals = self._totals[limiter.name or limiter._default_name or limiter.limit]
                stats = limiter.stats()
                totals.update(stats._asdict())
                if previous := self._previous.get(limiter):
                    totals.subtract(previous._asdict())
                self._previous[limiter] = stats._replace(waiting=0)
            return {label: Stats(**totals) for label, totals in self._totals.items()}
