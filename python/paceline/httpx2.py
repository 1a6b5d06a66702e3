"""Transports that limit the requests of an httpx2 client."""

from __future__ import annotations

from typing import TYPE_CHECKING

import httpx2

from ._client.options import ClientOptions
from ._client.transport import AsyncStream, AsyncTransport, SyncStream, SyncTransport
from ._limiter import Limiter

if TYPE_CHECKING:
    from typing_extensions import Unpack

__all__ = ["AsyncRateLimitTransport", "RateLimitTransport"]


class RateLimitTransport(SyncTransport, httpx2.BaseTransport):
    """Waits for `limit`, then sends through `transport` (by default a new `HTTPTransport`)."""

    _library = httpx2
    _stream_class = type("TrackedStream", (SyncStream, httpx2.SyncByteStream), {})

    def __init__(
        self,
        limit: str | Limiter | None = None,
        *,
        transport: httpx2.BaseTransport | None = None,
        **options: Unpack[ClientOptions],
    ) -> None:
        super().__init__(limit, options)
        self._transport = transport or httpx2.HTTPTransport()


class AsyncRateLimitTransport(AsyncTransport, httpx2.AsyncBaseTransport):
    """Waits for `limit`, then sends through `transport` (by default a new `AsyncHTTPTransport`)."""

    _library = httpx2
    _stream_class = type("TrackedStream", (AsyncStream, httpx2.AsyncByteStream), {})

    def __init__(
        self,
        limit: str | Limiter | None = None,
        *,
        transport: httpx2.AsyncBaseTransport | None = None,
        **options: Unpack[ClientOptions],
    ) -> None:
        super().__init__(limit, options)
        self._transport = transport or httpx2.AsyncHTTPTransport()
