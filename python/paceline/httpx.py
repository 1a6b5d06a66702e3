"""Transports that limit the requests of an httpx client."""

from __future__ import annotations

from typing import TYPE_CHECKING

import httpx

from ._client.options import ClientOptions
from ._client.transport import AsyncStream, AsyncTransport, SyncStream, SyncTransport
from ._limiter import Limiter

if TYPE_CHECKING:
    from typing_extensions import Unpack

__all__ = ["AsyncRateLimitTransport", "RateLimitTransport"]


class RateLimitTransport(SyncTransport, httpx.BaseTransport):
    """Waits for `limit`, then sends through `transport` (by default a new `HTTPTransport`)."""

    _library = httpx
    _stream_class = type("TrackedStream", (SyncStream, httpx.SyncByteStream), {})

    def __init__(
        self,
        limit: str | Limiter | None = None,
        *,
        transport: httpx.BaseTransport | None = None,
        **options: Unpack[ClientOptions],
    ) -> None:
        super().__init__(limit, options)
        self._transport = transport or httpx.HTTPTransport()


class AsyncRateLimitTransport(AsyncTransport, httpx.AsyncBaseTransport):
    """Waits for `limit`, then sends through `transport` (by default a new `AsyncHTTPTransport`)."""

    _library = httpx
    _stream_class = type("TrackedStream", (AsyncStream, httpx.AsyncByteStream), {})

    def __init__(
        self,
        limit: str | Limiter | None = None,
        *,
        transport: httpx.AsyncBaseTransport | None = None,
        **options: Unpack[ClientOptions],
    ) -> None:
        super().__init__(limit, options)
        self._transport = transport or httpx.AsyncHTTPTransport()
