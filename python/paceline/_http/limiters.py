"""Creates an adapter's limiters: one, one per route, or those of the `limits` option."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from .._errors import ConfigError
from .._limiter import Limiter
from .._native import normalize_method
from .._options import LimiterOptions, check_options, create_limiter
from .._pool import share_limiter

# Identifies a route cheaply in one framework. Its last element is the request's method.
RouteCacheKey: TypeAlias = tuple[Any, ...]

# With a limit function, every request supplies its own limit text.
_PLACEHOLDER_LIMIT = "0/s"


class LimiterSet:
    """One adapter's limiters. `identity` makes them the same in every worker of a pool.

    Attributes:
        fixed: The limiters that apply to every request. Empty if `is_per_route`.
        route_cache: Adapters read it for each request, and call `resolve_route` on a miss.
    """

    def __init__(
        self,
        limit: object,
        given_limiters: Sequence[Limiter],
        options: LimiterOptions,
        identity: str,
        is_per_route: bool,
        default_name: str | None,
    ) -> None:
        if isinstance(limit, Limiter):
            given_limiters = [limit]
        elif not given_limiters and not isinstance(limit, str) and not callable(limit):
            raise TypeError(
                "limit must be limit text, a function that returns it, or a Limiter, "
                f"got {type(limit).__name__}"
            )
        self._limit = limit if isinstance(limit, str) else _PLACEHOLDER_LIMIT
        self._options = options
        self._identity = identity
        self._route_limiters: dict[str, Limiter] = {}
        self.route_cache: dict[RouteCacheKey, Limiter] = {}
        self.is_per_route = is_per_route and not given_limiters and options.get("name") is None
        self.fixed = list(given_limiters)
        check_options(None if given_limiters else self._limit, options)
        for index, limiter in enumerate(given_limiters):
            share_limiter(limiter, f"{identity} {index}")
        if not given_limiters and not self.is_per_route:
            self.fixed.append(create_limiter(self._limit, options, default_name, identity))

    def get_route_limiter(self, name: str) -> Limiter:
        """Return the limiter of the route `name`, which is created on first use."""
        limiter = self._route_limiters.get(name)
        if limiter is None:
            limiter = create_limiter(self._limit, self._options, name, f"{self._identity} {name}")
            limiter = self._route_limiters.setdefault(name, limiter)
        return limiter

    def resolve_route(self, cache_key: RouteCacheKey, derive_name: Callable[[str], str]) -> Limiter:
        """Return and cache a route's limiter. `derive_name` receives the normalised method."""
        *route, method = cache_key
        normalized = normalize_method(method)
        limiter = self.route_cache.get((*route, normalized)) if method else None
        limiter = limiter or self.get_route_limiter(derive_name(normalized))
        # A client can send any number of unknown methods, so those share one entry.
        is_unknown = method and normalized == "OTHER"
        self.route_cache[(*route, normalized) if is_unknown else cache_key] = limiter
        return limiter

    def list_limiters(self) -> list[Limiter]:
        return [*self.fixed, *self._route_limiters.values()]

    def get_only_limiter(self) -> Limiter:
        limiters = self.list_limiters()
        if len(limiters) == 1:
            return limiters[0]
        if self.is_per_route:
            raise ConfigError(
                f"this adapter has a limiter per route, so far {sorted(self._route_limiters)}: "
                'call get_limiter("GET /path"), or set name for a single limiter'
            )
        raise ConfigError(f"this adapter has {len(limiters)} limiters: use .limiters")
