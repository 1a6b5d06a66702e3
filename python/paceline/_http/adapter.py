"""What every adapter exposes: its limiters, and its identity among a pool's workers."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any, cast

from .._callables import get_function_name
from .._limiter import Limiter
from .._options import LimiterOptions
from .._pool import derive_adapter_identity
from .handler import RequestHandler
from .options import Options

# The options that describe a deployment, which route decorators take from the app's settings.
DEPLOYMENT_OPTIONS = frozenset(
    {"store", "on_store_error", "trusted_proxies", "ipv6_prefix", "x_headers", "ietf"}
)


class Adapter:
    """The base class of middleware, dependencies and decorators."""

    _handler: RequestHandler

    def _get_handler(self) -> RequestHandler:
        return self._handler

    @property
    def limiter(self) -> Limiter:
        """The adapter's only limiter. Raises `ConfigError` unless it has exactly one."""
        return self._get_handler().limiters.get_only_limiter()

    @property
    def limiters(self) -> list[Limiter]:
        """All its limiters: those of `limits`, or one per route that this process has used."""
        return self._get_handler().limiters.list_limiters()

    def get_limiter(self, route: str) -> Limiter:
        """Return the limiter of `route`, such as `"GET /users/{id}"`, even before its first use."""
        limiters = self._get_handler().limiters
        return limiters.get_route_limiter(route) if limiters.is_per_route else self.limiter


class ViewDecorator(Adapter):
    """An adapter that wraps view functions."""

    def _annotate_wrapper(self, wrapper: Any) -> None:
        # `functools.wraps` copies these attributes to outer decorators.
        wrapper._paceline_decorators = (self, *get_view_decorators(wrapper))
        wrapper.limiter = _LimiterProxy(self)
        wrapper.limiters = _LimiterListProxy(self)


def get_view_decorators(view: object) -> tuple[ViewDecorator, ...]:
    """Return the `rate_limit` decorators of `view`, outermost first."""
    return getattr(view, "_paceline_decorators", ())


class _LimiterProxy:
    """`view.limiter`. A function has no properties, and a route's limiter is created lazily."""

    def __init__(self, adapter: Adapter) -> None:
        self._adapter = adapter

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._adapter.limiter, name)


class _LimiterListProxy(Sequence[Limiter]):
    """`view.limiters`."""

    def __init__(self, adapter: Adapter) -> None:
        self._adapter = adapter

    def __getitem__(self, index: Any) -> Any:
        return self._adapter.limiters[index]

    def __len__(self) -> int:
        return len(self._adapter.limiters)


def derive_identity(adapter_type: str, limit: object, options: Mapping[str, Any]) -> str:
    """Return a string that identifies a new adapter in every worker of a pool."""
    if isinstance(limit, Limiter):
        limit = limit.limit
    elif not isinstance(limit, str):
        limit = get_function_name(limit)
    key_name = get_function_name(options.get("key"))
    return derive_adapter_identity(f"{adapter_type} {limit} {key_name}")


def inherit_options(
    limit: object, options: Mapping[str, Any], settings: Mapping[str, Any], names: Collection[str]
) -> Options:
    """Return `options`, with defaults from those `settings` that are in `names` and can apply."""
    inherited = set(names)
    if "limits" in options:
        inherited.discard("key")
    if "limits" in options or isinstance(limit, Limiter):
        inherited -= LimiterOptions.__annotations__.keys()
    defaults = {name: value for name, value in settings.items() if name in inherited}
    return cast(Options, {**defaults, **options})
