"""A middleware that limits the requests of an aiohttp `ClientSession`."""

from __future__ import annotations

import inspect
from collections.abc import AsyncIterator, Awaitable
from typing import TYPE_CHECKING, Any

from aiohttp import ClientHandlerType, ClientRequest, ClientResponse, StreamReader

from ._client.options import ClientOptions
from ._client.sender import LimitedSender
from ._http.callbacks import wait_async
from ._limiter import Limiter
from ._native import OutgoingRequest

if TYPE_CHECKING:
    from typing_extensions import Unpack

__all__ = ["RateLimitMiddleware"]


class RateLimitMiddleware(LimitedSender):
    """Use as `ClientSession(middlewares=[RateLimitMiddleware("10/s")])`.

    `actual_cost` is called when the headers arrive. An async one may `await response.json()`.
    """

    def __init__(
        self, limit: str | Limiter | None = None, **options: Unpack[ClientOptions]
    ) -> None:
        super().__init__(limit, options)

    async def __call__(self, request: ClientRequest, handler: ClientHandlerType) -> ClientResponse:
        """Send `request` once it is admitted."""
        result, outgoing = await self._send_limited(request, handler, wait_async)
        response: ClientResponse = result
        if response.connection is None:
            outgoing.close()
        elif outgoing.holds_slot:
            # aiohttp releases the connection when the body ends or the response is closed.
            response.connection.add_callback(outgoing.close)
            response.content = _TrackedContent(response.content, outgoing)  # type: ignore[assignment]
        try:
            await self._settle_cost(outgoing, response, wait_async)
        except BaseException:
            response.close()
            raise
        return response

    def _get_status(self, response: Any) -> int:
        return int(response.status)

    def _is_replayable(self, request: Any) -> bool:
        return not getattr(request.body, "consumed", False)

    def _discard_response(self, response: Any) -> object:
        response.release()
        return None


class _TrackedContent:
    """A proxy of a `StreamReader` that reports each read, so that a slow body keeps its slot."""

    def __init__(self, content: StreamReader, outgoing: OutgoingRequest) -> None:
        self._content, self._outgoing = content, outgoing

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        # aiohttp selects how to upload a body, such as `data=response.content`, by `isinstance`.
        return StreamReader

    def __aiter__(self) -> AsyncIterator[Any]:
        return _TrackedContent(aiter(self._content), self._outgoing)  # type: ignore[arg-type]

    def __anext__(self) -> Awaitable[Any]:
        return self._track_read(anext(self._content))  # type: ignore[call-overload]

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(self._content, name)
        if inspect.iscoroutinefunction(attribute):
            return lambda *args, **kwargs: self._track_read(attribute(*args, **kwargs))
        if name.startswith("iter_"):
            return lambda *args, **kwargs: _TrackedContent(
                attribute(*args, **kwargs), self._outgoing
            )
        return attribute

    async def _track_read(self, read: Awaitable[Any]) -> Any:
        self._outgoing.set_reading(True)
        try:
            return await read
        except Exception:
            # After a failed body, aiohttp keeps the connection until the response is closed.
            self._outgoing.close()
            raise
        finally:
            self._outgoing.set_reading(False)
