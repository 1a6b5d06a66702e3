"""Client addresses and response headers, for any framework."""

import functools
from collections.abc import Sequence
from typing import Any

from ._errors import ConfigError
from ._native import Decision, HttpPolicy, RequestContext

__all__ = ["build_headers", "get_client_key"]

_create_policy = functools.lru_cache(maxsize=256, typed=True)(HttpPolicy)


def get_client_key(
    peer: Any,
    forwarded_for: str | None = None,
    *,
    trusted_proxies: int | Sequence[str] = 0,
    ipv6_prefix: int = 56,
) -> str:
    """Return the client's normalised address, which is every adapter's default key.

    Args:
        peer: The socket peer's address, or `None` on a Unix socket. In a key function or a limited
            view, pass only the request: the adapter's `trusted_proxies` and `ipv6_prefix` apply.
        forwarded_for: The `X-Forwarded-For` header, with repeated lines joined by commas.
        trusted_proxies: The address ranges, or the number of hops, that can set that header.
        ipv6_prefix: IPv6 clients that share this many leading bits share a key.
    """
    if peer is not None and not isinstance(peer, str):
        if (forwarded_for, trusted_proxies, ipv6_prefix) != (None, 0, 56):
            raise TypeError("get_client_key(request) takes no options: set them on the adapter")
        return _get_context(peer).client_key
    if not isinstance(trusted_proxies, int | str):
        trusted_proxies = tuple(trusted_proxies)
    policy = _create_policy(trusted_proxies=trusted_proxies, ipv6_prefix=ipv6_prefix)
    return policy.get_client_key(peer, forwarded_for)


def build_headers(
    decision: Decision, *, x_headers: bool = True, ietf: str | None = None, name: str | None = None
) -> dict[str, str]:
    """Return the response headers for `decision`, including `Retry-After` for a refusal.

    Args:
        decision: The result of `try_acquire` or `peek`.
        x_headers: Whether to include `X-RateLimit-*`.
        ietf: Also include the IETF `RateLimit` fields of this draft, such as `"draft-12"`.
        name: The policy name in those fields.
    """
    return _create_policy(x_headers=x_headers, ietf=ietf, name=name).build_headers(decision)


def _get_context(request: Any) -> RequestContext:
    for attribute in ("scope", "environ", "META"):
        state = request if isinstance(request, dict) else getattr(request, attribute, None)
        if state is not None:
            context: RequestContext | None = state.get("paceline.context")
            if context is None:
                raise ConfigError(
                    "no Paceline adapter has resolved this request's client address: "
                    "call get_client_key(peer, forwarded_for, trusted_proxies=...) instead"
                )
            return context
    raise TypeError(f"peer must be a str, None or a request, got {type(request).__name__}")
