"""A transport adapter that limits the requests of a `requests.Session`."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import requests
from requests.adapters import BaseAdapter, HTTPAdapter

from ._client.body import BodyTracker
from ._client.options import ClientOptions
from ._client.sender import LimitedSender
from ._http.callbacks import run_sync, wait_blocking
from ._limiter import Limiter

if TYPE_CHECKING:
    from typing_extensions import Unpack

__all__ = ["RateLimitAdapter"]


class RateLimitAdapter(LimitedSender, BaseAdapter):
    """Waits for `limit`, then sends through `adapter` (by default a new `HTTPAdapter`).

    Use it as `session.mount("https://", RateLimitAdapter("10/s"))`.
    """

    def __init__(
        self,
        limit: str | Limiter | None = None,
        *,
        adapter: BaseAdapter | None = None,
        **options: Unpack[ClientOptions],
    ) -> None:
        super().__init__(limit, options)
        self._adapter = adapter or HTTPAdapter()

    def send(
        self, request: requests.PreparedRequest, stream: bool = False, *args: Any, **kwargs: Any
    ) -> requests.Response:
        """Send `request` once it is admitted."""

        def send_request(request: requests.PreparedRequest) -> requests.Response:
            return self._adapter.send(request, stream, *args, **kwargs)

        result, outgoing = run_sync(self._send_limited(request, send_request, wait_blocking))
        response: requests.Response = result
        # Digest authentication sends its second request through this attribute.
        response.connection = self  # type: ignore[assignment]
        metadata = {name: value for name, value in vars(response).items() if name != "raw"}
        tracker = BodyTracker(self, outgoing, functools.partial(_build_response, metadata))
        if not tracker.is_needed:
            return response
        if stream:
            response.raw = _TrackedBody(response.raw, tracker)
            return response
        with contextlib.closing(outgoing):
            with tracker:
                response.content  # noqa: B018
            run_sync(self._settle_cost(outgoing, response, wait_blocking))
        return response

    def close(self) -> None:
        """Close the inner adapter."""
        self._adapter.close()

    def _get_status(self, response: Any) -> int:
        return int(response.status_code)

    def _is_replayable(self, request: Any) -> bool:
        return isinstance(request.body, bytes | str | None)

    def _discard_response(self, response: Any) -> object:
        return response.close()


def _build_response(metadata: dict[str, Any], body: bytes) -> requests.Response:
    response = requests.Response()
    vars(response).update(metadata, _content=body, _content_consumed=True)
    return response


class _TrackedBody:
    """A proxy of urllib3's response that finishes the request when the body ends or is closed."""

    def __init__(self, raw: Any, tracker: BodyTracker) -> None:
        vars(self).update(_raw=raw, _tracker=tracker)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._raw, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._raw, name, value)

    def __enter__(self) -> _TrackedBody:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __iter__(self) -> Iterator[bytes]:
        return self._track_chunks(iter(self._raw))

    def stream(self, *args: Any, **kwargs: Any) -> Iterator[bytes]:
        return self._track_chunks(self._raw.stream(*args, **kwargs))

    def read(self, amt: int | None = None, *args: Any, **kwargs: Any) -> bytes:
        with self._tracker:
            chunk: bytes = self._raw.read(amt, *args, **kwargs)
        return self._record_chunk(chunk, self._raw.closed and len(chunk) != amt)

    def read1(self, *args: Any, **kwargs: Any) -> bytes:
        with self._tracker:
            chunk: bytes = self._raw.read1(*args, **kwargs)
        return self._record_chunk(chunk, not chunk)

    def readinto(self, buffer: Any) -> int:
        chunk = self.read(len(buffer))
        buffer[: len(chunk)] = chunk
        return len(chunk)

    def close(self) -> None:
        try:
            self._raw.close()
        finally:
            self._finish_request()

    def _track_chunks(self, chunks: Iterator[bytes]) -> Iterator[bytes]:
        while True:
            with self._tracker:
                chunk = next(chunks, None)
            if chunk is None:
                self._finish_request()
                return
            yield self._record_chunk(chunk, False)

    def _record_chunk(self, chunk: bytes, is_last: bool) -> bytes:
        self._tracker.record_chunk(chunk)
        if is_last:
            self._finish_request()
        return chunk

    def _finish_request(self) -> None:
        run_sync(self._tracker.finish_request(wait_blocking))
