"""The options that every web adapter takes."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, TypeAlias

from .._limiter import Limiter
from .._native import Decision
from .._options import LimiterOptions

# Takes the framework's request. Sync or async.
RequestFunction: TypeAlias = Callable[[Any], Any]
Limit: TypeAlias = str | Limiter | RequestFunction


class CommonOptions(LimiterOptions, total=False):
    """The options of `Limiter`, and the HTTP options that FastAPI cannot inject.

    Attributes:
        exempt: Exact paths that are not limited, with or without the server's root path.
        refusal: `refusal(request, decision)` returns the response that replaces the 429.
        dry_run: Charge and send headers, but forward every request.
        count: Which requests stay charged.
        is_success: `is_success(request, response)`. The default is a status below 400, except
            that `count="failures"` does not refund HTML or a redirect in response to a POST.
        trusted_proxies: Address ranges or a hop count. Only these can set `X-Forwarded-For`.
        ipv6_prefix: IPv6 clients that share this many bits share a key. The default is 56.
        x_headers: Whether to send `X-RateLimit-*`. The default is true.
        ietf: Also send the IETF `RateLimit` fields of this draft, such as `"draft-12"`.
    """

    exempt: Iterable[str]
    refusal: Callable[[Any, Decision], Any] | None
    dry_run: bool
    count: Literal["all", "failures", "successes"]
    is_success: Callable[[Any, Any], Any] | None
    trusted_proxies: int | Sequence[str]
    ipv6_prefix: int
    x_headers: bool
    ietf: str | None


class Options(CommonOptions, total=False):
    """`CommonOptions`, and the functions of the request.

    Attributes:
        key: Returns a `str` or an `int`; anything else is a 400. The default is the client address.
        cost: A number, or a function that returns one.
        skip: If it returns true, the request is not limited.
        limits: `(limiter, key function)` pairs to charge all or none, instead of one limit.
            A key function of `None` selects the client address.
    """

    key: RequestFunction | None
    cost: int | RequestFunction
    skip: RequestFunction | None
    limits: Sequence[tuple[Limiter, RequestFunction | None]]
