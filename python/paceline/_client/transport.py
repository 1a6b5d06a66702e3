"""The transports for httpx and httpx2, which have the same API but separate classes."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncIterator, Iterator
from types import ModuleType
from typing import Any

from .._http.callbacks import Wait, run_sync, wait_async, wait_blocking
from .._native import OutgoingRequest
from .._types import Headers
from .body import BodyTracker
from .sender import LimitedSender


class _TrackedStream:
    def __init__(self, stream: Any, tracker: BodyTracker) -> None:
        self._stream, self._tracker = stream, tracker


class SyncStream(_TrackedStream):
    """A response body that finishes its request when it is closed."""

    def __iter__(self) -> Iterator[bytes]:
        chunks = iter(self._stream)
        while True:
            with self._tracker:
                chunk = next(chunks, None)
            if chunk is None:
                return
            self._tracker.record_chunk(chunk)
            yield chunk

    def close(self) -> None:
        try:
            self._stream.close()
        finally:
            run_sync(self._tracker.finish_request(wait_blocking))


class AsyncStream(_TrackedStream):
    """A response body that finishes its request when it is closed."""

    async def __aiter__(self) -> AsyncIterator[bytes]:
        chunks = aiter(self._stream)
        try:
            while True:
                with self._tracker:
                    chunk = await anext(chunks, None)
                if chunk is None:
                    return
                self._tracker.record_chunk(chunk)
                yield chunk
        finally:
            if hasattr(chunks, "aclose"):
                await chunks.aclose()

    async def aclose(self) -> None:
        try:
            await self._stream.aclose()
        finally:
            await self._tracker.finish_request(wait_async)


class _Transport(LimitedSender):
    _library: ModuleType
    _stream_class: type[_TrackedStream]
    _transport: Any

    def _get_headers(self, message: Any) -> Headers:
        # `items()` would join repeated fields and decode each value.
        headers: Headers = message.headers.raw
        return headers

    def _get_status(self, response: Any) -> int:
        return int(response.status_code)

    def _is_replayable(self, request: Any) -> bool:
        return isinstance(request.stream, self._library.ByteStream)

    async def _handle_limited(self, request: Any, send: Any, wait: Wait) -> Any:
        response, outgoing = await self._send_limited(request, send, wait)
        response.request = request
        if response.is_closed:
            # The inner transport has read the body, as a mock or a cache does.
            with contextlib.closing(outgoing):
                await self._settle_cost(outgoing, response, wait)
        else:
            self._track_body(response, outgoing)
        return response

    def _track_body(self, response: Any, outgoing: OutgoingRequest) -> None:
        library, status, request = self._library, response.status_code, response.request
        headers = response.headers

        def copy_response(body: bytes) -> Any:
            copy = library.Response(status, headers=headers, stream=library.ByteStream(body))
            copy.request = request
            # The compressed body of an abandoned response is truncated.
            with contextlib.suppress(library.DecodingError):
                copy.read()
            return copy

        tracker = BodyTracker(self, outgoing, copy_response)
        if tracker.is_needed:
            response.stream = self._stream_class(response.stream, tracker)


class SyncTransport(_Transport):
    """Implements `BaseTransport`."""

    def handle_request(self, request: Any) -> Any:
        send = self._transport.handle_request
        return run_sync(self._handle_limited(request, send, wait_blocking))

    def close(self) -> None:
        self._transport.close()

    def _discard_response(self, response: Any) -> object:
        return response.close()


class AsyncTransport(_Transport):
    """Implements `AsyncBaseTransport`."""

    async def handle_async_request(self, request: Any) -> Any:
        return await self._handle_limited(request, self._transport.handle_async_request, wait_async)

    async def aclose(self) -> None:
        await self._transport.aclose()

    def _discard_response(self, response: Any) -> object:
        return response.aclose()
