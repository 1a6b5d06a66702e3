"""The options that every client adapter takes."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from .._limiter import Limiter, LimiterOptions
from .._types import Key, Seconds

# Each takes the client's request. In an async adapter it may be async.
KeySource: TypeAlias = Key | Callable[[Any], Any] | None
CountSource: TypeAlias = int | Callable[[Any], Any]
LimitsItem: TypeAlias = Limiter | tuple[Limiter, KeySource] | tuple[Limiter, KeySource, CountSource]


class ClientOptions(LimiterOptions, total=False):
    """What a client adapter takes besides its limit, as well as the options of `Limiter`.

    Attributes:
        limits: `(limiter, key, cost)` items to charge all or none, instead of one limit. A missing
            key or cost, or a key of `None`, is that of the `key` or `cost` option.
        key: A key, or a function of the request. The default is the URL's host and port.
        cost: A number, or a function of the request.
        priority: A number, or a function of the request. Higher goes first.
        timeout: The maximum wait, after which the request raises `RateLimited`.
        actual_cost: A function of the response whose result replaces `cost`, unless it is `None`.
        max_retries: How often a refused request with a replayable body is repeated. Default 0.
        max_pause: The longest pause that an upstream can request. The default is one hour.
        max_request_delay: The longest that a request takes to reach the upstream. Default 1 s.
    """

    limits: Sequence[LimitsItem]
    key: KeySource
    cost: CountSource
    priority: CountSource
    timeout: Seconds | None
    actual_cost: Callable[[Any], Any] | None
    max_retries: int
    max_pause: Seconds
    max_request_delay: Seconds
