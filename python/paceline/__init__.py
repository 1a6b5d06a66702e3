"""A fast rate limiter that never admits more than the limit, in one process or across a fleet."""

import atexit as _atexit
from typing import TYPE_CHECKING

from . import _native, testing
from ._batch import (
    acquire_all,
    acquire_all_async,
    acquire_permit_all,
    acquire_permit_all_async,
    try_acquire_all,
    try_acquire_all_async,
)
from ._decorator import rate_limit
from ._errors import ConfigError, PacelineError, RateLimited, StoreError
from ._event_log import Event, EventLog
from ._limiter import Limiter, Stats, list_limiters
from ._native import Decision, Decisions, ManualClock, Store, __version__
from ._permit import Permit
from ._policy import Policy
from ._runtime import awaiting as _awaiting
from ._usage import RuleUsage, Usage

__all__ = [
    "ConfigError",
    "Decision",
    "Decisions",
    "Event",
    "EventLog",
    "Limiter",
    "ManualClock",
    "PacelineError",
    "Permit",
    "Policy",
    "RateLimited",
    "RuleUsage",
    "Stats",
    "Store",
    "StoreError",
    "Usage",
    "__version__",
    "acquire_all",
    "acquire_all_async",
    "acquire_permit_all",
    "acquire_permit_all_async",
    "list_limiters",
    "rate_limit",
    "testing",
    "try_acquire_all",
    "try_acquire_all_async",
]

_native.register_wait_callbacks(_awaiting.settle_async, _awaiting.find_gevent_wait)
_atexit.register(_native.flush_logs)

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """Import a submodule such as `paceline.httpx` on first use: its library is optional."""
        import importlib.util

        if (
            name.startswith("_")
            or not name.isidentifier()
            or importlib.util.find_spec(f"{__name__}.{name}") is None
        ):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return importlib.import_module(f"{__name__}.{name}")
